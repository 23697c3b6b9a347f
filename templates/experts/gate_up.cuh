// A token by itself: gate, up, the activation, and its quantisation for `down`. A block makes 32 rows of one pair at
// a time, which is one part of down's input. A lane has a row, and a warp has one K-split of gate or of up, so a warp's
// lanes read the same activations and shared memory broadcasts them.

// What a thread of gate_up does, here and in a window. Without a gate matrix, Layer::Gate is Layer::Up.
template <class Layer> struct GateUpThread {
    using Gate = typename Layer::Gate;
    using Up = typename Layer::Up;
    static constexpr int K_SPLITS = Up::K_SPLITS, WARPS = (1 + Layer::GATED) * K_SPLITS, THREADS = WARPS * WARP;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, k_split = warp % K_SPLITS;
    const bool is_up = warp >= K_SPLITS, as_gate = Layer::ONE_TYPE || !is_up;

    // Sums the K-splits of a pair's rows, and writes them as down's input. One whole warp calls it.
    INLINE void finish(const Call& call, int pair, int part, const float (&partial)[WARPS][WARP], const Bias<Layer> (&biases)[2]) const {
        float gate = partial[0][lane], up = partial[WARPS - K_SPLITS][lane];
#pragma unroll
        for (int s = 1; s < K_SPLITS; s++) gate += partial[s][lane], up += partial[WARPS - K_SPLITS + s][lane];
        const float value[1] = {activate<Layer>(biases[GATE].added_to(gate), biases[UP].added_to(up))};
        write_input((Input<typename Layer::Down::Type>*)call.inner + pair * Layer::Down::PARTS + part, value, true);
    }
};

template <class Layer> INLINE void load_gate_up_books() {
    Layer::Up::Type::load_books(threadIdx.x, GateUpThread<Layer>::THREADS);
    if (!Layer::ONE_TYPE) Layer::Gate::Type::load_books(threadIdx.x, GateUpThread<Layer>::THREADS);
}

template <class Layer> struct WithBookCopies : Layer {
    using Gate = typename Layer::Gate::template WithBooks<Layer::BOOK_COPIES>;
    using Up = typename Layer::Up::template WithBooks<Layer::BOOK_COPIES>;
};

// The grid is (FFN / 32, TOP_K, tokens). For a FEW tokens its first side may be shorter, and a pair's blocks take the parts
// in turn. Pairs that share an expert then read it at about the same time, so L2 serves all but one.
template <class Plain, bool FEW> INLINE void gate_up_of_pair(const Call& call) {
    using Layer = WithBookCopies<Plain>;
    using Gate = typename Layer::Gate;
    using Up = typename Layer::Up;
    using Thread = GateUpThread<Layer>;
    constexpr int THREADS = Thread::THREADS, QUADS = HIDDEN / 4, THREAD_QUADS = ceil_div(QUADS, THREADS);
    __shared__ Input<typename Gate::Type> gate_input[Gate::PARTS];
    __shared__ Input<typename Up::Type> up_input[Layer::ONE_TYPE ? 1 : Up::PARTS];
    __shared__ float partial[Thread::WARPS][WARP];

    const Thread own;
    const int k = blockIdx.y, token = blockIdx.z, pair = token * TOP_K + k, k_split = own.k_split;
    load_gate_up_books<Layer>();
    if (call.is_empty()) return;
    if (!call.runs_beside) wait_for_previous_kernel();
    let_next_kernel_start();

    // The input is asked for before the weights, or it would queue behind them.
    const size_t number = call.slots.number(k, token);
    const int expert = Layer::BIASED ? call.expert_in(number, pair) : 0;
    uint4 x_bits[THREAD_QUADS];
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++)
        x_bits[i] = call.x.load_quad_bits(call.x.at(token, 4 * min(i * THREADS + threadIdx.x, QUADS - 1)), !call.runs_beside);
    if (number >= call.slots.count) return;

    int row = blockIdx.x * WARP + own.lane;
    const char* chunks = call.slots.address(number) + (own.is_up ? Up::start(row, k_split) : Gate::start(row, k_split));
    unsigned w[larger(Gate::BATCH_WORDS, Up::BATCH_WORDS)];
    const auto load = [&] { own.as_gate ? Gate::load(w, chunks, own.lane, k_split) : Up::load(w, chunks, own.lane, k_split); };
    load();
    if (blockIdx.x + threadIdx.x == 0) call.count_resident(number);

    // Every block quantises the input for itself, while its weights are in flight.
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++) {
        const int quad = i * THREADS + threadIdx.x;
        float values[4];
        call.x.to_floats(x_bits[i], values);
        write_input(gate_input + quad * 4 / PART, values, quad < QUADS);
        if constexpr (!Layer::ONE_TYPE) write_input(up_input + quad * 4 / PART, values, quad < QUADS);
    }
    __syncthreads();

#pragma unroll 1
    for (int part = blockIdx.x;; part += gridDim.x, row += gridDim.x * WARP) {
        const bool more = FEW && part + gridDim.x < Layer::Down::PARTS;
        const Bias<Layer> biases[] = {{call, expert, GATE, row}, {call, expert, UP, row}};
        const float sum = own.as_gate ? k_split_sum<Gate>(w, chunks, own.lane, k_split, gate_input) : k_split_sum<Up>(w, chunks, own.lane, k_split, up_input);
        if (more) chunks += gridDim.x * WARP * (own.is_up ? Up::ROW_BYTES : Gate::ROW_BYTES), load();
        if (part != blockIdx.x) __syncthreads();
        partial[own.warp][own.lane] = sum;
        __syncthreads();
        if (own.warp == 0) own.finish(call, pair, part, partial, biases);
        if (!more) return;
    }
}

// One block waits in any case, so that the kernel ends after the one before it.
template <class Layer, bool FEW> INLINE void gate_up(const Call& call) {
    gate_up_of_pair<Layer, FEW>(call);
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
}
