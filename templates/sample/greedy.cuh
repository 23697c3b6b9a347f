// The likeliest token, and of equals the lowest. The grid is (enough for the vocabulary, outputs), and the block
// that ends last chooses among the blocks' candidates.

// A key above a token. Keys are ordered as their floats, and any NaN is the largest.
INLINE uint2 better(uint2 a, uint2 b) { return a.x > b.x || (a.x == b.x && a.y < b.y) ? a : b; }

INLINE uint2 best_of_warp(uint2 own) {
    const unsigned key = lanes_max<WARP>(own.x);
    return {key, ~lanes_max<WARP>(own.x == key ? ~own.y : 0)};
}

INLINE void greedy(const Arguments& a) {
    constexpr int QUADS = ceil_div(VOCABULARY, WARP) * WARP / 4, WARPS = THREADS / WARP;
    constexpr uint2 NONE = {0, ~0u};
    __shared__ uint2 of_warps[WARPS];
    const int t = threadIdx.x, first = blockIdx.x * THREAD_QUADS * THREADS + t;
    wait_for_previous_kernel();
    let_next_kernel_start();

    float4 quads[THREAD_QUADS];
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++) quads[i] = __ldcg((const float4*)a.logits + blockIdx.y * QUADS + min(first + i * THREADS, QUADS - 1));
    uint2 best = NONE;
#pragma unroll
    for (int i = 0; i < 4 * THREAD_QUADS; i++) {
        const float4 quad = quads[i / 4];
        const float logit = i % 4 == 0 ? quad.x : i % 4 == 1 ? quad.y : i % 4 == 2 ? quad.z : quad.w;
        const unsigned token = 4 * (first + i / 4 * THREADS) + i % 4;
        if (token < VOCABULARY) best = better(best, {logit != logit ? ~0u : key_of(logit + 0.0f), token});
    }
    best = best_of_warp(best);
    if (t % WARP == 0) of_warps[t / WARP] = best;
    __syncthreads();
    if (t >= WARP) return;

    uint2* candidates = a.candidates + blockIdx.y * gridDim.x;
    best = best_of_warp(t < WARPS ? of_warps[t] : NONE);
    if (t == 0) candidates[blockIdx.x] = best;
    if (!__shfl_sync(ALL_LANES, int(t == 0 && arrives_last(a.tickets + blockIdx.y, gridDim.x)), 0)) return;
    __syncwarp();
    for (int block = t; block < gridDim.x; block += WARP) best = better(best, __ldcg(candidates + block));
    best = best_of_warp(best);
    if (t == 0) a.chosen[blockIdx.y] = a.batch->chosen[blockIdx.y] = fabsf(float_of(best.x)) <= LARGEST ? int(best.y) : NO_TOKEN;
}
