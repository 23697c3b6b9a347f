// A prompt's rows, which `prepare` has quantised, through one matrix. The grid is (its rows / threads, tiles of tokens).
// The input has a row for each of a token's RUNS.

template <class M, class T> INLINE void linear_prompt(const Arguments& a) {
    constexpr int TILE_TOKENS = T::COLUMNS / (M::Type::QUANTISED ? 1 : FLOAT_TERMS);
    __shared__ int tokens[T::COLUMNS];
    __shared__ unsigned sources[T::COLUMNS];
    const int first = blockIdx.y * TILE_TOKENS, own_row = (blockIdx.x * T::WARPS + threadIdx.x / WARP) * WARP + threadIdx.x % 8 * 4;
    const float4 bias = a.bias && own_row < M::ROWS ? __ldg((const float4*)(a.bias + own_row)) : float4{};
    M::Type::load_books(threadIdx.x, T::THREADS);
    if (M::Type::BOOK_BYTES) __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    const int run = RUNS > 1 ? blockIdx.x * T::THREADS / (M::ROWS / RUNS) : 0;
    const auto store = [&](int input, int row, float (&sums)[4]) {
        if (input < 0) return;
        const int token = input / RUNS;
        const size_t at = size_t(token) * M::ROWS + row;
        const float factor = a.factors ? a.factors[token] : 1;
        const float4 addend = a.addend ? __ldcg((const float4*)(a.addend + at)) : float4{};
        *(float4*)(a.y + at) = {fmaf(SCALE, fmaf(factor, sums[0], bias.x), addend.x), fmaf(SCALE, fmaf(factor, sums[1], bias.y), addend.y),
                                fmaf(SCALE, fmaf(factor, sums[2], bias.z), addend.z), fmaf(SCALE, fmaf(factor, sums[3], bias.w), addend.w)};
    };
    Product<M, T>().template run<1>(min(TILE_TOKENS, int(a.rows) - first), [=](int n) { return (first + n) * RUNS + run; }, FLOAT_TERMS, a.weights, a.input, tokens, sources, store);
}
