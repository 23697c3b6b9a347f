// Down. The grid is (HIDDEN / DOWN_ROWS, 1, tokens), and a block makes its rows for all of a token's experts.
// Fused, it also sums them. Otherwise it writes each pair's row for `combine`, and the bits come out the same.

// The one place where experts are summed: in routing order, with each product and sum rounded.
INLINE float add_expert(float total, float weight, float value) { return __fadd_rn(total, __fmul_rn(weight, value)); }

template <class Layer, bool FUSED> INLINE void down(const Call& call) {
    using Down = typename Layer::Down;
    using Part = Input<typename Down::Type>;
    constexpr int THREADS = Layer::DOWN_THREADS, ROWS = Layer::DOWN_ROWS, STRANDS = Down::STRANDS;
    __shared__ Part staged[Layer::STAGE_INNER ? TOP_K * Down::PARTS : 1];
    __shared__ __align__(16) float partial[ROWS][(ceil_div(TOP_K * STRANDS, 4) | 1) * 4];  // odd, to spread the banks
    __shared__ __align__(16) float weights[TOP_K];
    __shared__ bool served[TOP_K];

    const int t = threadIdx.x, token = blockIdx.z;
    const int row = blockIdx.x * ROWS + t % ROWS, strand = t / ROWS % STRANDS, k = t / (ROWS * STRANDS);

    // This kernel starts once gate_up has waited for all earlier work, so these loads can overlap gate_up.
    const size_t number = k < TOP_K ? call.slots.numbers.load_integer(call.slots.numbers.at(token, k)) : NO_SLOT;
    const unsigned weight_bits = FUSED && t < TOP_K ? call.weights.load_bits(call.weights.at(token, t)) : 0;
    const bool has_slot = number < call.slots.count;
    const char* chunks = call.slots.first + number * call.slots.step + Down::start(row, strand);
    unsigned w[Down::BATCH_WORDS];
    if (has_slot) Down::load(w, chunks, row, strand);
    let_next_kernel_start();
    if (FUSED && t < TOP_K) weights[t] = call.weights.to_float(weight_bits);
    if (!FUSED && k < TOP_K && t % (ROWS * STRANDS) == 0) served[k] = has_slot;
    const char* y_at = call.y.at(token, row);
    const Part* inner = (const Part*)call.inner + token * TOP_K * Down::PARTS;
    wait_for_previous_kernel();

    if constexpr (Layer::STAGE_INNER) {
        constexpr int CHUNKS = sizeof(staged) / 16;
#pragma unroll
        for (int i = 0; i < ceil_div(CHUNKS, THREADS); i++)
            if (i * THREADS + t < CHUNKS) ((uint4*)staged)[i * THREADS + t] = ((const uint4*)inner)[i * THREADS + t];
        inner = staged;
        __syncthreads();
    }

    float* row_partial = partial[t % ROWS];
    if (has_slot) row_partial[t / ROWS] = Down::sum(w, chunks, row, strand, inner + k * Down::PARTS);
    else if (FUSED && k < TOP_K) row_partial[t / ROWS] = call.refuse();
    __syncthreads();

    const auto pair_value = [&](int k, int r) {
        float value = partial[r][k * STRANDS];
#pragma unroll
        for (int s = 1; s < STRANDS; s++) value += partial[r][k * STRANDS + s];
        return value;
    };
    if constexpr (FUSED) {
        if (t >= ROWS) return;
        float total = 0;
#pragma unroll
        for (int k = 0; k < TOP_K; k++) total = add_expert(total, weights[k], pair_value(k, t));
        call.y.store(y_at, total);
    } else if (t < ROWS * TOP_K) {
        const int k = t / ROW_GROUP % TOP_K, r = t / (ROW_GROUP * TOP_K) * ROW_GROUP + t % ROW_GROUP;
        if (served[k]) call.rows[row_index(token, k, blockIdx.x * ROWS + r)] = pair_value(k, r);
    }
}

// The grid is (HIDDEN / COMBINE_ROWS, 1, tokens). Rows may lie across a link, so each thread makes one load.
constexpr int COMBINE_ROWS = 16;

KERNEL(HELPER_THREADS) combine(Call call) {
    __shared__ __align__(16) float values[COMBINE_ROWS * TOP_K];
    __shared__ float weights[TOP_K];
    __shared__ bool is_far[EXPERTS];
    const int t = threadIdx.x, token = blockIdx.z, k = t / 2 % TOP_K;
    wait_for_previous_kernel();
    let_next_kernel_start();

    bool far[ceil_div(EXPERTS, HELPER_THREADS)];
#pragma unroll
    for (int e = t, i = 0; i < sizeof far; e += HELPER_THREADS, i++) far[i] = call.is_far && e < EXPERTS && call.is_far[e];
    const unsigned weight_bits = call.weights.load_bits(call.weights.at(token, k));
    const int id = call.expert(token, k);
#pragma unroll
    for (int e = t, i = 0; i < sizeof far; e += HELPER_THREADS, i++)
        if (e < EXPERTS) is_far[e] = far[i];
    if (t < 2 * TOP_K && t % 2) weights[k] = id < 0 ? call.refuse() : call.weights.to_float(weight_bits);
    __syncthreads();

    const float* rows = (id >= 0 && is_far[id] ? call.far_rows : call.rows) + row_index(token, 0, blockIdx.x * COMBINE_ROWS);
    if (t < COMBINE_ROWS * TOP_K / 4) ((float4*)values)[t] = __ldcg((const float4*)rows + t);
    __syncthreads();
    if (t >= COMBINE_ROWS) return;

    float total = 0;
#pragma unroll
    for (int k = 0; k < TOP_K; k++) total = add_expert(total, weights[k], values[row_index(0, k, t)]);
    call.y.store(call.y.at(token, blockIdx.x * COMBINE_ROWS + t), total);
}
