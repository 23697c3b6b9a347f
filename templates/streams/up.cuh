// The second half of a mix.

// Makes the input of `up` from load(quad), which gives the results of `down`.
template <class Up, class Load> INLINE void write_low(int float_terms, char* input, Load load) {
#pragma unroll
    for (int i = 0, quad = threadIdx.x; i < ceil_div(RANK / 4, THREADS); i++, quad += THREADS) {
        if (quad / WARP * WARP >= RANK / 4) break;
        const float4 low = load(min(quad, RANK / 4 - 1)) * (1.0f / STREAMS);
        const float values[4] = {silu(low.x), silu(low.y), silu(low.z), silu(low.w)};
        write_quad<Up>(float_terms, input, 4 * quad, values, quad < RANK / 4);
    }
}

// For a few rows. A block has the same few columns of every stream, and the grid is (enough for all, rows).
template <class Up> INLINE void mix_up(const Arguments& a) {
    constexpr int COLUMNS = BLOCK_ROWS<Up> / STREAMS;
    __shared__ Input<typename Up::Type> input[Up::PARTS];
    __shared__ Shares shares;
    __shared__ float gated[BLOCK_ROWS<Up>];
    const int own = threadIdx.x % BLOCK_ROWS<Up>, strand = threadIdx.x / BLOCK_ROWS<Up>, stream = own / COLUMNS;
    const int row = stream * HIDDEN + blockIdx.x * COLUMNS + own % COLUMNS;
    const char* chunks = a.up + Up::start(row, strand);
    unsigned w[Up::BATCH_WORDS];
    Up::load(w, chunks, row, strand);
    Up::Type::load_books(threadIdx.x, THREADS);
    const float norm = __ldg(a.norm + row);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const StreamSums* sums = sums_of(a, blockIdx.y);
    const float x = __ldcg(a.streams + blockIdx.y * (STREAMS * HIDDEN) + row), factor = __ldcg(&sums[stream].factor);
    write_low<Up>(0, (char*)input, [&](int quad) {
        float4 low = {};
#pragma unroll
        for (int s = 0; s < STREAMS; s++) low = low + __ldcg((const float4*)sums[s].down + quad) * __ldcg(&sums[s].factor);
        return low;
    });
    __syncthreads();
    shares.own<Up>() = Up::sum(w, chunks, row, strand, input);
    __syncthreads();
    if (strand == 0) gated[own] = times_sigmoid(x * norm * factor, shares.total<Up>());
    __syncthreads();
    if (threadIdx.x < COLUMNS) {
        float sum = 0;
#pragma unroll
        for (int s = 0; s < STREAMS; s++) sum += gated[s * COLUMNS + threadIdx.x];
        a.mixed[blockIdx.y * HIDDEN + row] = sum * (1.0f / STREAMS);
    }
    if (blockIdx.x == 0) store_shares(a, a.shares, blockIdx.y);
}

// Between a prompt's two products. A block has one row.
template <class Up> INLINE void mix_low(const Arguments& a) {
    const size_t row = blockIdx.x;
    wait_for_previous_kernel();
    let_next_kernel_start();
    write_low<Up>(FLOAT_TERMS, a.input + row * INPUT_ROW_BYTES<Up>, [&](int quad) { return __ldcg((const float4*)(a.low + row * RANK) + quad); });
    store_shares(a, a.shares, row);
}

// After them. The grid is (enough for a stream's quads, rows).
INLINE void mix_finish(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    const size_t row = blockIdx.y;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad >= HIDDEN / 4) return;
    float4 sum = {};
#pragma unroll
    for (int s = 0; s < STREAMS; s++) {
        const size_t at = (row * STREAMS + s) * (HIDDEN / 4) + quad;
        const float4 gate = __ldcg((const float4*)a.gates + at), norm = __ldg((const float4*)a.norm + s * (HIDDEN / 4) + quad);
        const float4 normed = __ldcg((const float4*)a.streams + at) * norm * __ldcg(&sums_of(a, row)[s].factor);
        sum = sum + normed * float4{sigmoid(gate.x), sigmoid(gate.y), sigmoid(gate.z), sigmoid(gate.w)};
    }
    ((float4*)a.mixed)[row * (HIDDEN / 4) + quad] = sum * (1.0f / STREAMS);
}
