// A token whose experts are all on this card: down, and the sum over experts. A block makes a few rows for all of
// them. The bits are those that window_down and `combine` give.

// For one token, the grid has a block for every DOWN_ROWS. For a FEW it is (any, 1, tokens), a thread has FEW_SETS rows at
// a time, and a token's blocks take those in turn. Larger ones than MOST_TURN_THREADS have one turn each.
template <class Layer, bool FEW> INLINE void down(const Call& call) {
    using Down = typename Layer::Down;
    using Part = Input<typename Down::Type>;
    constexpr int ROWS = Layer::DOWN_ROWS, K_SPLITS = Down::K_SPLITS, THREADS = ceil_div(TOP_K * K_SPLITS * ROWS, WARP) * WARP;
    constexpr int SETS = FEW ? Layer::FEW_SETS : 1, TURN_ROWS = SETS * ROWS;
    constexpr int SHARES = K_SPLITS + Layer::BIASED;  // of one expert's row
    __shared__ Part staged[Layer::STAGE_INNER ? TOP_K * Down::PARTS : 1];
    __shared__ __align__(16) float partial[TURN_ROWS][(ceil_div(TOP_K * SHARES, 4) | 1) * 4];  // odd, to spread the banks
    __shared__ __align__(16) float weights[TOP_K];

    const int t = threadIdx.x, token = FEW ? blockIdx.z : 0, k_split = t / ROWS % K_SPLITS, k = t / (ROWS * K_SPLITS);
    const int first_row = blockIdx.x * TURN_ROWS, step = gridDim.x * TURN_ROWS;

    // This kernel starts once the ids are there and the slots are filled, so these loads can overlap gate_up.
    const size_t number = k < TOP_K ? call.slots.number(k, token) : NO_SLOT;
    const unsigned weight_bits = t < TOP_K ? call.weights.load_bits(call.weights.at(token, t)) : 0;
    const bool has_slot = number < call.slots.count;
    unsigned w[SETS * Down::BATCH_WORDS];
    const auto load = [&](int start, int block) {
#pragma unroll
        for (int set = 0, row = start + t % ROWS; set < SETS; set++, row += ROWS)
            Down::load(w + set * Down::BATCH_WORDS, call.slots.address(number) + Down::start(row, block + k_split), row, block + k_split);
    };
    float biases[SETS] = {};
    const auto begin = [&](int start) {
        if (has_slot) load(start, 0);
#pragma unroll
        for (int set = 0, row = start + t % ROWS; set < SETS; set++, row += ROWS)
            if (Layer::BIASED && has_slot && k_split == 0) biases[set] = Bias<Layer>(call, call.expert_in(number, token * TOP_K + k), DOWN, row).value;
    };
    const auto addend_at = [&](int start) { return call.addend && t < TURN_ROWS ? __ldcg(call.addend + token * HIDDEN + start + t) : 0; };
    begin(first_row);
    let_next_kernel_start();
    Down::Type::load_books(t, THREADS);
    if (t < TOP_K) weights[t] = call.weights.to_float(weight_bits);
    const char* y_at = call.y.at(token, first_row + t);
    const Part* inner = (const Part*)call.inner + token * (TOP_K * Down::PARTS);
    wait_for_previous_kernel();

    float next_addend = addend_at(first_row);
    if constexpr (Layer::STAGE_INNER) {
        constexpr int CHUNKS = sizeof(staged) / 16;
#pragma unroll
        for (int i = 0; i < ceil_div(CHUNKS, THREADS); i++)
            if (i * THREADS + t < CHUNKS) ((uint4*)staged)[i * THREADS + t] = ((const uint4*)inner)[i * THREADS + t];
        inner = staged;
    }
    if (Layer::STAGE_INNER || Down::Type::BOOK_BYTES) __syncthreads();

#pragma unroll 1
    for (int start = first_row;; start += step) {
        const bool more = FEW && THREADS <= MOST_TURN_THREADS && start + step < HIDDEN;
        const float addend = next_addend;
        float sums[SETS] = {};
        if (has_slot) {
            const Together<Down, SETS, 1> own(w, [&](int block) { load(start, block); }, k_split, inner + k * Down::PARTS, 1);
#pragma unroll
            for (int set = 0; set < SETS; set++) sums[set] = own.totals[set][0];
        }
        if (start != first_row) __syncthreads();
#pragma unroll
        for (int set = 0; set < SETS && k < TOP_K; set++) {
            float* shares = partial[set * ROWS + t % ROWS] + k * SHARES;
            shares[k_split] = has_slot ? sums[set] : call.without_slot(number, token * TOP_K + k, start + set * ROWS + t % ROWS, k_split);
            if (Layer::BIASED && k_split == 0) shares[K_SPLITS] = biases[set];
        }
        if (more) begin(start + step), next_addend = addend_at(start + step);
        __syncthreads();

        if (t < TURN_ROWS) {
            float total = 0;
#pragma unroll
            for (int k = 0; k < TOP_K; k++) {
                float value = partial[t][k * SHARES];
#pragma unroll
                for (int s = 1; s < SHARES; s++) value += partial[t][k * SHARES + s];
                total = add_expert(total, weights[k], value);
            }
            call.y.store(FEW ? call.y.at(token, start + t) : y_at, total + addend);
        }
        if (!more) return;
    }
}
