// What goes from card to card. A target is another card's memory or mapped host memory.
// Unlike a peer memcpy, a graph can capture these.

// The calling threads, of which this is number `thread` of `threads`, copy bytes of any alignment.
INLINE void copy_bytes(char* target, const char* source, size_t bytes, size_t thread, size_t threads) {
    const size_t chunks = (size_t(target) | size_t(source)) % 16 ? 0 : bytes / 16;
    for (size_t i = thread; i < chunks; i += threads) ((uint4*)target)[i] = __ldcv((const uint4*)source + i);
    for (size_t i = chunks * 16 + thread; i < bytes; i += threads) target[i] = __ldcv(source + i);
}

// Any grid will do.
KERNEL(HELPER_THREADS) peer_store(char* target, const char* source, size_t bytes) {
    copy_bytes(target, source, bytes, blockIdx.x * HELPER_THREADS + threadIdx.x, gridDim.x * HELPER_THREADS);
}

// Through host memory, `stream_out` on one card and `stream_in` on the other run at once with the same grid,
// so both directions of the link work together. Block b takes every gridDim-th step of 4 KiB, and after each
// raises its count, for which the other card's block b waits.
constexpr int STEP_BYTES = 16 * HELPER_THREADS;

struct Counts {
    int late;
    struct alignas(64) { unsigned steps; } by_block[63];
};

// `own` has a count for each block too. A replay freezes arguments, so they live on the card.
KERNEL(HELPER_THREADS) stream_out(char* bounce, const char* source, size_t bytes, unsigned* own, volatile Counts* shared) {
    unsigned steps = own[blockIdx.x];
    for (size_t at = blockIdx.x * STEP_BYTES; at < bytes; at += gridDim.x * STEP_BYTES) {
        copy_bytes(bounce + at, source + at, min(bytes - at, size_t(STEP_BYTES)), threadIdx.x, HELPER_THREADS);
        __syncthreads();
        if (threadIdx.x) continue;
        __threadfence_system();
        shared->by_block[blockIdx.x].steps = own[blockIdx.x] = ++steps;
    }
}

// What does not arrive in time is filled with ones, which is NaN in every float type.
KERNEL(HELPER_THREADS) stream_in(char* target, const char* bounce, size_t bytes, unsigned* own, volatile Counts* shared) {
    unsigned steps = own[blockIdx.x];
    for (size_t at = blockIdx.x * STEP_BYTES; at < bytes; at += gridDim.x * STEP_BYTES) {
        const bool late = threadIdx.x == 0 && !await_count(&shared->by_block[blockIdx.x].steps, ++steps, &shared->late);
        if (late) shared->late = 1;
        const size_t size = min(bytes - at, size_t(STEP_BYTES));
        if (!__syncthreads_or(late)) copy_bytes(target + at, bounce + at, size, threadIdx.x, HELPER_THREADS);
        else for (size_t i = threadIdx.x; i < size; i += HELPER_THREADS) target[at + i] = -1;
        if (threadIdx.x == 0) own[blockIdx.x] = steps;
    }
}

// A *message* is what a peer needs of a call: the rows of x, back to back, and then the ids as int32.
struct Messages {
    char* to[7];  // null after the last
};

// The grid is (HIDDEN / 4 / HELPER_THREADS, 1, tokens).
KERNEL(HELPER_THREADS) send(Call call, Messages messages) {
    wait_for_previous_kernel();
    const int token = blockIdx.z, quad = blockIdx.x * HELPER_THREADS + threadIdx.x;
    const uint4 bits = call.x.load_quad_bits(call.x.at(token, 4 * min(quad, HIDDEN / 4 - 1)));
    const int id = quad < TOP_K ? call.expert(token, quad) : 0;
#pragma unroll
    for (char* message : messages.to) {
        if (!message) return;
        const Tensor x = {message, HIDDEN, call.x.dtype};
        if (quad < TOP_K) ((int*)x.at(call.tokens, 0))[token * TOP_K + quad] = id;
        if (quad >= HIDDEN / 4) continue;
        if (x.dtype == FLOAT32) *(uint4*)x.at(token, 4 * quad) = bits;
        else *(uint2*)x.at(token, 4 * quad) = {bits.x, bits.y};
    }
}
