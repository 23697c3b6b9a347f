// Gate, up, the activation, and its quantisation for `down`. The grid is (FFN / 32, TOP_K, tokens).
// A block makes 32 rows of one pair, which is one part of down's input. A lane has a row, and a warp has one
// strand of gate or of up, so a warp's lanes read the same activations and shared memory broadcasts them.

INLINE float swiglu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }

template <class Layer> INLINE void gate_up(const Call& call) {
    using Gate = typename Layer::Gate;
    using Up = typename Layer::Up;
    using Down = typename Layer::Down;
    constexpr bool ONE_TYPE = SAME<typename Gate::Type, typename Up::Type>;
    constexpr int THREADS = Layer::GATE_UP_THREADS, STRANDS = Gate::STRANDS;
    constexpr int QUADS = HIDDEN / 4, THREAD_QUADS = ceil_div(QUADS, THREADS);
    __shared__ Input<typename Gate::Type> gate_input[Gate::PARTS];
    __shared__ Input<typename Up::Type> up_input[ONE_TYPE ? 1 : Up::PARTS];
    __shared__ float partial[2 * STRANDS][WARP];

    const int k = blockIdx.y, token = blockIdx.z, warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int row = blockIdx.x * WARP + lane, strand = warp % STRANDS;
    const bool is_up = warp >= STRANDS;
    wait_for_previous_kernel();
    let_next_kernel_start();

    // The input is asked for before the weights, or it would queue behind them.
    const size_t number = call.slots.numbers.load_integer(call.slots.numbers.at(token, k));
    uint4 x_bits[THREAD_QUADS];
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++)
        x_bits[i] = call.x.load_quad_bits(call.x.at(token, 4 * min(i * THREADS + threadIdx.x, QUADS - 1)));
    if (number >= call.slots.count) return;

    const char* chunks = call.slots.first + number * call.slots.step + (is_up ? Up::start(row, strand) : Gate::start(row, strand));
    unsigned w[larger(Gate::BATCH_WORDS, Up::BATCH_WORDS)];
    if (ONE_TYPE || !is_up) Gate::load(w, chunks, row, strand);
    else Up::load(w, chunks, row, strand);

    // A wholly resident layer has no `route` to count its pairs.
    if (call.slots.first && blockIdx.x + threadIdx.x == 0) atomicAdd(&call.experts[number].pairs, 1);

    // Every block quantises the input for itself, while its weights are in flight.
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++) {
        const int quad = i * THREADS + threadIdx.x;
        float values[4];
        call.x.to_floats(x_bits[i], values);
        write_input(gate_input + quad * 4 / PART, values, quad < QUADS);
        if constexpr (!ONE_TYPE) write_input(up_input + quad * 4 / PART, values, quad < QUADS);
    }
    __syncthreads();

    partial[warp][lane] = ONE_TYPE || !is_up ? Gate::sum(w, chunks, row, strand, gate_input) : Up::sum(w, chunks, row, strand, up_input);
    __syncthreads();
    if (warp) return;

    float gate = partial[0][lane], up = partial[STRANDS][lane];
#pragma unroll
    for (int s = 1; s < STRANDS; s++) gate += partial[s][lane], up += partial[STRANDS + s][lane];
    const float value[1] = {swiglu(gate, up)};
    write_input((Input<typename Down::Type>*)call.inner + (token * TOP_K + k) * Down::PARTS + blockIdx.x, value, true);
}
