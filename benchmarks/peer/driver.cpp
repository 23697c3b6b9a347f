// A flat C interface to llama.cpp for benchmarks/versus/llama.py, which then needs no copy of its structures.
#include <cstdio>
#include <string>
#include <utility>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-cpu.h"
#include "llama.h"

// libllama exports it, though llama.h leaves it out.
const std::vector<std::pair<std::string, ggml_tensor*>>& llama_internal_get_tensor_map(const llama_model* model);

struct Session {
    llama_context* context;
    llama_batch_ext* batch;
    ggml_threadpool* threads;
};

// Each of the model's tensors that was moved, and a twin that has the bytes which it does not use now.
struct Moved {
    ggml_context* context;
    ggml_backend_buffer* buffer;
    std::vector<std::pair<ggml_tensor*, ggml_tensor*>> twins;

    void swap() {
        for (auto [tensor, twin] : twins) {
            std::swap(tensor->buffer, twin->buffer);
            std::swap(tensor->data, twin->data);
            std::swap(tensor->extra, twin->extra);
        }
    }
};

extern "C" {

bool driver_has_card() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU); }

// The experts of the first `host_layers` stay on the host, as with --n-cpu-moe, and are pinned there.
// With no card in sight, as under an empty CUDA_VISIBLE_DEVICES, the CPU back end has the whole model.
llama_model* driver_load(const char* path, int host_layers, ggml_log_callback log) {
    llama_log_set(log, nullptr);
    llama_backend_init();
    std::vector<std::string> patterns;
    for (int layer = 0; layer < host_layers; ++layer)
        patterns.push_back("^blk\\." + std::to_string(layer) + "\\.ffn_[a-z_]+_exps");
    std::vector<llama_model_tensor_buft_override> overrides;
    for (const std::string& pattern : patterns) overrides.push_back({pattern.c_str(), ggml_backend_cpu_buffer_type()});
    overrides.push_back({nullptr, nullptr});

    llama_model_params options = llama_model_default_params();
    options.n_gpu_layers = driver_has_card() ? -1 : 0;
    if (driver_has_card()) options.split_mode = LLAMA_SPLIT_MODE_NONE;
    options.load_mode = LLAMA_LOAD_MODE_NONE;
    options.tensor_buft_overrides = overrides.data();
    options.progress_callback = [](float, void*) { return true; };
    return llama_model_load_from_file(path, options);
}

// Copies the experts of all but the first `host_layers` from the host to the card, while no session is open. The
// model is then as --n-cpu-moe would have loaded it, without the wait for pinning its host memory again.
Moved* driver_move(llama_model* model, int host_layers) {
    const auto& tensors = llama_internal_get_tensor_map(model);
    Moved moved{ggml_init({tensors.size() * ggml_tensor_overhead(), nullptr, true}), nullptr, {}};
    for (const auto& [name, tensor] : tensors) {
        int layer = 0;
        if (name.find("_exps") != name.npos && std::sscanf(name.c_str(), "blk.%d", &layer) && layer >= host_layers)
            moved.twins.push_back({tensor, ggml_dup_tensor(moved.context, tensor)});
    }
    auto* device = ggml_backend_dev_by_type(driver_has_card() ? GGML_BACKEND_DEVICE_TYPE_GPU : GGML_BACKEND_DEVICE_TYPE_CPU);
    moved.buffer = ggml_backend_alloc_ctx_tensors_from_buft(moved.context, ggml_backend_dev_buffer_type(device));
    if (!moved.buffer) {
        ggml_free(moved.context);
        return nullptr;
    }
    ggml_backend_buffer_set_usage(moved.buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (auto [tensor, twin] : moved.twins) ggml_backend_tensor_set(twin, tensor->data, 0, ggml_nbytes(tensor));
    moved.swap();
    return new Moved(moved);
}

void driver_move_back(Moved* moved) {
    moved->swap();
    ggml_backend_buffer_free(moved->buffer);
    ggml_free(moved->context);
    delete moved;
}

// `capacity` is of each sequence, and so is `outputs`: the most tokens of one call whose logits are asked for.
Session* driver_open(llama_model* model, int sequences, int capacity, int micro_batch, int outputs, int threads,
                     bool flash_attention, bool unified, size_t cache_bytes, float cpu_share) {
    llama_context_params options = llama_context_default_params();
    options.n_seq_max = sequences;
    options.kv_unified = unified;
    options.n_ctx = options.n_batch = capacity * sequences;
    options.n_ubatch = micro_batch;
    options.n_outputs_max = outputs * sequences;
    options.n_outputs_max_per_seq = outputs;
    options.swa_full = false;  // as in llama.cpp's programs
    options.n_threads = options.n_threads_batch = threads;
    options.flash_attn_type = flash_attention ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    options.moe_cache_size = cache_bytes;
    options.moe_cache_cpu_share = cpu_share;
    llama_context* context = llama_init_from_model(model, options);
    if (!context) return nullptr;
    ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    auto* session = new Session{context, llama_batch_ext_init(context), ggml_threadpool_new(&pool)};
    llama_attach_threadpool(context, session->threads, nullptr);
    return session;
}

// `tokens` is [sequences, count]. It gives the logits after each one's last `outputs`, or null. Position 0 starts anew.
const float* driver_feed(Session* session, const llama_token* tokens, int sequences, int count, llama_pos start,
                         int outputs) {
    if (start == 0) llama_memory_clear(llama_get_memory(session->context), false);
    llama_batch_ext_clear(session->batch);
    for (int at = 0; at < sequences * count; ++at) {
        llama_pos position = start + at % count;
        if (llama_batch_ext_add_token(session->batch, at / count, tokens[at]) != at) return nullptr;
        llama_batch_ext_set_pos(session->batch, at, &position);
        if (at % count >= count - outputs) llama_batch_ext_set_output_logits(session->batch, at, true);
    }
    if (llama_process(session->context, LLAMA_PROCESS_TYPE_DECODE, session->batch)) return nullptr;
    return llama_get_logits(session->context);
}

void driver_close(Session* session) {
    llama_batch_ext_free(session->batch);
    llama_free(session->context);
    ggml_threadpool_free(session->threads);
    delete session;
}
}
