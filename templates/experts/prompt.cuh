// A prompt's kernels. The grid is (rows / threads, tiles), and any number of blocks will do for the tiles.

template <class Layer> INLINE void add_biases(const Call& call, const Tile& tile, Role role, int row, float (&values)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = Bias<Layer>(call, tile.expert, role, row + i).added_to(values[i]);
}

template <class M, class T, int ROW_PAIRS, class Use>
INLINE void multiply_tile(const Call& call, const Tile& tile, size_t offset, const char* inputs, int* pairs, unsigned* sources, Use use) {
    const auto pair_of = [&](int n) { return __ldcg(call.prompt.order + tile.first + n); };
    Product<M, T>().template run<ROW_PAIRS>(tile.count, pair_of, input_terms(call), tile.slot + offset, inputs, pairs, sources, use);
}

// Gate and then up. Between them, gate's results wait in memory, where the thread that wrote them finds them.
template <class Layer, class T> INLINE void prompt_gate_up(const Call& call) {
    using Gate = typename Layer::Gate;
    using Up = typename Layer::Up;
    using Down = typename Layer::Down;
    __shared__ int pairs[T::COLUMNS];
    __shared__ unsigned sources[T::COLUMNS];
    Up::Type::load_books(threadIdx.x, T::THREADS);
    if (!Layer::ONE_TYPE) Gate::Type::load_books(threadIdx.x, T::THREADS);
    wait_for_previous_kernel();
    let_next_kernel_start();

    for_each_tile(call, [&](const Tile& tile) {
        const auto use = [&](Role role, int pair, int row, float (&values)[4]) {
            add_biases<Layer>(call, tile, role, row, values);
            float4* kept = (float4*)(call.prompt.gates + size_t(pair) * Up::ROWS + row);
            if (role == GATE) {
                if (pair >= 0) *kept = {values[0], values[1], values[2], values[3]};
                return;
            }
            const float4 quad = Layer::GATED && pair >= 0 ? __ldcg(kept) : float4{};
            const float gates[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
            for (int i = 0; i < 4; i++) values[i] = activate<Layer>(gates[i], values[i]);
            write_quad<Down>(input_terms(call), call.inner + size_t(pair) * INPUT_ROW_BYTES<Down>, row, values, pair >= 0);
        };
        if constexpr (!Layer::ONE_TYPE)
            multiply_tile<Gate, T, TOP_K>(call, tile, Gate::OFFSET, input_of<Layer>(call, GATE), pairs, sources,
                                          [&](int pair, int row, float (&values)[4]) { use(GATE, pair, row, values); });
#pragma unroll 1
        for (int role = Layer::GATED && Layer::ONE_TYPE ? GATE : UP; role <= UP; role++)
            multiply_tile<Up, T, TOP_K>(call, tile, role == UP ? Up::OFFSET : Gate::OFFSET, call.inputs, pairs, sources,
                                        [&](int pair, int row, float (&values)[4]) { use(Role(role), pair, row, values); });
    });
}

template <class Layer, class T> INLINE void prompt_down(const Call& call) {
    using Down = typename Layer::Down;
    __shared__ int pairs[T::COLUMNS];
    __shared__ unsigned sources[T::COLUMNS];
    Down::Type::load_books(threadIdx.x, T::THREADS);
    let_next_kernel_start();
    wait_for_previous_kernel();

    for_each_tile(call, [&](const Tile& tile) {
        multiply_tile<Down, T, 1>(call, tile, Down::OFFSET, call.inner, pairs, sources, [&](int pair, int row, float (&values)[4]) {
            add_biases<Layer>(call, tile, DOWN, row, values);
            if (pair >= 0) *(float4*)(call.rows + size_t(pair) * HIDDEN + row) = {values[0], values[1], values[2], values[3]};
        });
    });
}
