// Turns logits into *scores*, in place, by the repetition penalty, the bias and a grammar's mask. A warp has one *run*
// of 128 tokens, and notes the key of its best score. The grid is (enough for the runs, outputs).

INLINE void score(const Arguments& a) {
    constexpr int QUADS = ceil_div(VOCABULARY, WARP) * WARP / 4, RUNS = ceil_div(QUADS, WARP), WORDS = QUADS / 8, BLOCK_WORDS = THREADS / 8;
    __shared__ uint2 bits[BLOCK_WORDS];
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    const float penalty = __ldcg(&a.batch->draws[blockIdx.y].repetition_penalty);
    const bool has_bias = __ldcg(&a.batch->draws[blockIdx.y].has_bias), has_mask = __ldcg(&a.batch->draws[blockIdx.y].has_mask);
    // These lie in host memory, so each is read only for an output that has it, and a block's bits in one request.
    const float4 bias = has_bias && quad < QUADS ? __ldcv((const float4*)a.bias + blockIdx.y * QUADS + quad) : float4{};
    if (threadIdx.x < BLOCK_WORDS) {
        const int word = blockIdx.y * WORDS + min(int(blockIdx.x * BLOCK_WORDS + threadIdx.x), WORDS - 1);
        bits[threadIdx.x] = {penalty != 1 ? __ldcv(a.seen + word) : 0, has_mask ? __ldcv(a.allowed + word) : ~0u};
    }
    __syncthreads();
    const unsigned seen = bits[threadIdx.x / 8].x >> quad % 8 * 4, allowed = bits[threadIdx.x / 8].y >> quad % 8 * 4;
    wait_for_previous_kernel();
    let_next_kernel_start();

    float4* at = (float4*)a.logits + blockIdx.y * QUADS + quad;
    const float4 logits = quad < QUADS ? __ldcg(at) : float4{};
    float scores[4] = {logits.x, logits.y, logits.z, logits.w};
    const float amounts[4] = {bias.x, bias.y, bias.z, bias.w};
    unsigned best = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        // The penalty leaves a finite logit finite, so only the model's own faults give no token.
        if (seen >> i & 1 && fabsf(scores[i]) <= LARGEST) scores[i] = fmaxf(fminf(scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty, LARGEST), -LARGEST);
        scores[i] += amounts[i];
        const bool is_banned = !(allowed >> i & 1) && scores[i] <= LARGEST;  // the mask hides no fault either
        if (is_banned || 4 * quad + i >= VOCABULARY) scores[i] = minus_infinity();
        best = max(best, scores[i] != scores[i] ? ~0u : key_of(scores[i]));
    }
    if (quad < QUADS) *at = {scores[0], scores[1], scores[2], scores[3]};
    best = lanes_max<WARP>(best);
    if (threadIdx.x % WARP == 0 && quad / WARP < RUNS) a.run_keys[blockIdx.y * RUNS + quad / WARP] = best;
}
