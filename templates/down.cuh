// Down, in two forms that give the same bits. `down` makes a few rows for all of a token's experts in each
// block, and sums them. `down_rows` makes 32 rows of one pair in each block, and leaves the sum to `combine`.

// The one place where experts are summed: in routing order, with each product and sum rounded.
INLINE float add_expert(float total, float weight, float value) { return __fadd_rn(total, __fmul_rn(weight, value)); }

// Fused, the grid is (HIDDEN / DOWN_ROWS, 1, tokens), and otherwise (HIDDEN / 32, TOP_K, tokens).
template <class Layer, bool FUSED> INLINE void down(const Call& call) {
    using Down = typename Layer::Down;
    using Part = Input<typename Down::Type>;
    constexpr int PAIRS = FUSED ? TOP_K : 1, ROWS = FUSED ? Layer::DOWN_ROWS : WARP, STRANDS = Down::STRANDS;
    constexpr int THREADS = ceil_div(PAIRS * STRANDS * ROWS, WARP) * WARP;
    __shared__ Part staged[Layer::STAGE_INNER ? PAIRS * Down::PARTS : 1];
    __shared__ __align__(16) float partial[ROWS][(ceil_div(PAIRS * STRANDS, 4) | 1) * 4];  // odd, to spread the banks
    __shared__ __align__(16) float weights[PAIRS];

    const int t = threadIdx.x, token = blockIdx.z, first_k = FUSED ? 0 : blockIdx.y;
    const int row = blockIdx.x * ROWS + t % ROWS, strand = t / ROWS % STRANDS, k = FUSED ? t / (ROWS * STRANDS) : 0;

    // This kernel starts once gate_up has waited for all earlier work, so these loads can overlap gate_up.
    const size_t number = k < PAIRS ? call.slots.numbers.load_integer(call.slots.numbers.at(token, first_k + k)) : NO_SLOT;
    const unsigned weight_bits = FUSED && t < PAIRS ? call.weights.load_bits(call.weights.at(token, t)) : 0;
    const bool has_slot = number < call.slots.count;
    if (!FUSED && !has_slot) {
        // One block always waits, so that the end of this kernel implies the end of gate_up.
        if (blockIdx.x + blockIdx.y + blockIdx.z == 0) let_next_kernel_start(), wait_for_previous_kernel();
        return;
    }
    const char* chunks = call.slots.first + number * call.slots.step + Down::start(row, strand);
    unsigned w[Down::BATCH_WORDS];
    if (has_slot) Down::load(w, chunks, row, strand);
    let_next_kernel_start();
    if (FUSED && t < PAIRS) weights[t] = call.weights.to_float(weight_bits);
    const char* y_at = call.y.at(token, row);
    const Part* inner = (const Part*)call.inner + (token * TOP_K + first_k) * Down::PARTS;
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
    else if (k < PAIRS) row_partial[t / ROWS] = call.refuse();
    __syncthreads();
    if (t >= ROWS) return;

    float total = 0;
#pragma unroll
    for (int k = 0; k < PAIRS; k++) {
        float value = row_partial[k * STRANDS];
#pragma unroll
        for (int s = 1; s < STRANDS; s++) value += row_partial[k * STRANDS + s];
        total = FUSED ? add_expert(total, weights[k], value) : value;
    }
    if (FUSED) call.y.store(y_at, total);
    else call.rows[(token * TOP_K + first_k) * HIDDEN + row] = total;
}

// The grid is (HIDDEN / 32, 1, tokens). Rows may lie across a link, so all that a block needs is asked for at once.
KERNEL(HELPER_THREADS) combine(Call call) {
    constexpr int QUADS = WARP / 4, LOADS = ceil_div(TOP_K * QUADS, HELPER_THREADS), FLAGS = ceil_div(EXPERTS, HELPER_THREADS);
    __shared__ __align__(16) float values[TOP_K][WARP];
    __shared__ float weights[TOP_K];
    __shared__ bool is_far[FLAGS * HELPER_THREADS];
    const int t = threadIdx.x, token = blockIdx.z;
    let_next_kernel_start();
    wait_for_previous_kernel();

    bool far[FLAGS];
    int ids[LOADS];
#pragma unroll
    for (int i = 0; i < FLAGS; i++) far[i] = call.is_far && call.is_far[min(i * HELPER_THREADS + t, EXPERTS - 1)];
    const unsigned weight_bits = call.weights.load_bits(call.weights.at(token, min(t, TOP_K - 1)));
#pragma unroll
    for (int i = 0; i < LOADS; i++) ids[i] = call.expert(token, min((i * HELPER_THREADS + t) / QUADS, TOP_K - 1));
#pragma unroll
    for (int i = 0; i < FLAGS; i++) is_far[i * HELPER_THREADS + t] = far[i];
    if (t < TOP_K) weights[t] = call.weights.to_float(weight_bits);
    __syncthreads();

#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const int k = (i * HELPER_THREADS + t) / QUADS;
        if (k >= TOP_K) break;
        const float* rows = ids[i] >= 0 && is_far[ids[i]] ? call.far_rows : call.rows;
        ((float4*)values[k])[t % QUADS] = __ldcg((const float4*)(rows + (token * TOP_K + k) * HIDDEN) + blockIdx.x * QUADS + t % QUADS);
        if (ids[i] < 0 && t % QUADS == 0) weights[k] = call.refuse();
    }
    __syncthreads();
    if (t >= WARP) return;

    float total = 0;
#pragma unroll
    for (int k = 0; k < TOP_K; k++) total = add_expert(total, weights[k], values[k][t]);
    call.y.store(call.y.at(token, blockIdx.x * WARP + t), total);
}
