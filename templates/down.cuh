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

    const auto pair_value = [&](int k) {
        float value = row_partial[k * STRANDS];
#pragma unroll
        for (int s = 1; s < STRANDS; s++) value += row_partial[k * STRANDS + s];
        return value;
    };
    if constexpr (FUSED) {
        if (t >= ROWS) return;
        float total = 0;
#pragma unroll
        for (int k = 0; k < TOP_K; k++) total = add_expert(total, weights[k], pair_value(k));
        call.y.store(y_at, total);
    } else if (has_slot && strand == 0) {
        call.rows[(token * TOP_K + k) * HIDDEN + row] = pair_value(k);
    }
}

// The grid is (HIDDEN / HELPER_THREADS, 1, tokens). Rows may lie across the link, so all are asked for at once.
KERNEL(HELPER_THREADS) combine(Call call) {
    __shared__ const float* rows[TOP_K];
    __shared__ float weights[TOP_K];
    const int t = threadIdx.x, token = blockIdx.z, row = blockIdx.x * HELPER_THREADS + t;
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (t < TOP_K) {
        const unsigned weight_bits = call.weights.load_bits(call.weights.at(token, t));
        const int id = call.expert(token, t);
        const bool far = id >= 0 && call.is_far && call.is_far[id];
        rows[t] = (far ? call.far_rows : call.rows) + (token * TOP_K + t) * HIDDEN;
        weights[t] = id < 0 ? call.refuse() : call.weights.to_float(weight_bits);
    }
    __syncthreads();
    if (row >= HIDDEN) return;

    float total = 0;
#pragma unroll
    for (int first = 0; first < TOP_K; first += 16) {
        float values[16];
#pragma unroll
        for (int k = first; k < smaller(first + 16, TOP_K); k++) values[k - first] = __ldcg(rows[k] + row);
#pragma unroll
        for (int k = first; k < smaller(first + 16, TOP_K); k++) total = add_expert(total, weights[k], values[k - first]);
    }
    call.y.store(call.y.at(token, row), total);
}
