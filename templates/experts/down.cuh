// A token whose experts are all on this card: down, and the sum over experts. A block makes a few rows for all
// of them. The grid is (HIDDEN / DOWN_ROWS, 1, tokens). The bits are those that window_down and `combine` give.

template <class Layer> INLINE void down(const Call& call) {
    using Down = typename Layer::Down;
    using Part = Input<typename Down::Type>;
    constexpr int ROWS = Layer::DOWN_ROWS, STRANDS = Down::STRANDS, THREADS = ceil_div(TOP_K * STRANDS * ROWS, WARP) * WARP;
    constexpr int SHARES = STRANDS + Layer::BIASED;  // of one expert's row
    __shared__ Part staged[Layer::STAGE_INNER ? TOP_K * Down::PARTS : 1];
    __shared__ __align__(16) float partial[ROWS][(ceil_div(TOP_K * SHARES, 4) | 1) * 4];  // odd, to spread the banks
    __shared__ __align__(16) float weights[TOP_K];

    const int t = threadIdx.x, token = blockIdx.z, row = blockIdx.x * ROWS + t % ROWS, strand = t / ROWS % STRANDS, k = t / (ROWS * STRANDS);

    // This kernel starts once gate_up has waited for all earlier work, so these loads can overlap gate_up.
    const size_t number = k < TOP_K ? call.slots.number(k, token) : NO_SLOT;
    const unsigned weight_bits = t < TOP_K ? call.weights.load_bits(call.weights.at(token, t)) : 0;
    const bool has_slot = number < call.slots.count;
    const char* chunks = call.slots.address(number) + Down::start(row, strand);
    unsigned w[Down::BATCH_WORDS];
    if (has_slot) Down::load(w, chunks, row, strand);
    let_next_kernel_start();
    Down::Type::load_books(t, THREADS);
    float* shares = partial[t % ROWS];
    if (Layer::BIASED && k < TOP_K && strand == 0)
        shares[k * SHARES + STRANDS] = has_slot ? Bias<Layer>(call, call.expert_in(number, token * TOP_K + k), DOWN, row).value : 0;
    if (t < TOP_K) weights[t] = call.weights.to_float(weight_bits);
    const char* y_at = call.y.at(token, row);
    const float addend = call.addend && t < ROWS ? __ldcg(call.addend + token * HIDDEN + row) : 0;
    const Part* inner = (const Part*)call.inner + token * (TOP_K * Down::PARTS);
    wait_for_previous_kernel();

    if constexpr (Layer::STAGE_INNER) {
        constexpr int CHUNKS = sizeof(staged) / 16;
#pragma unroll
        for (int i = 0; i < ceil_div(CHUNKS, THREADS); i++)
            if (i * THREADS + t < CHUNKS) ((uint4*)staged)[i * THREADS + t] = ((const uint4*)inner)[i * THREADS + t];
        inner = staged;
    }
    if (Layer::STAGE_INNER || Down::Type::BOOK_BYTES) __syncthreads();

    if (has_slot) shares[k * SHARES + strand] = Down::sum(w, chunks, row, strand, inner + k * Down::PARTS);
    else if (k < TOP_K) shares[k * SHARES + strand] = call.refuse();
    __syncthreads();
    if (t >= ROWS) return;

    float total = 0;
#pragma unroll
    for (int k = 0; k < TOP_K; k++) {
        float value = shares[k * SHARES];
#pragma unroll
        for (int s = 1; s < SHARES; s++) value += shares[k * SHARES + s];
        total = add_expert(total, weights[k], value);
    }
    call.y.store(y_at, total + addend);
}
