// Sums each token's rows, wherever they were made. A kernel of the same call has waited for ids and weights.

// The one place where experts are summed: in routing order, with each product and sum rounded.
INLINE float add_expert(float total, float weight, float value) { return __fadd_rn(total, __fmul_rn(weight, value)); }

// The grid is (HIDDEN / 32, 1, tokens). Rows may lie across a link, so all that a block needs is asked for at once.
KERNEL(HELPER_THREADS) combine(Call call) {
    constexpr int QUADS = WARP / 4, LOADS = ceil_div(TOP_K * QUADS, HELPER_THREADS), FLAGS = ceil_div(EXPERTS, HELPER_THREADS);
    __shared__ __align__(16) float values[TOP_K][WARP];
    __shared__ float weights[TOP_K];
    __shared__ bool is_far[FLAGS * HELPER_THREADS];
    const int t = threadIdx.x, token = blockIdx.z;
    let_next_kernel_start();

    bool far[FLAGS];
    int ids[LOADS];
#pragma unroll
    for (int i = 0; i < FLAGS; i++) far[i] = call.is_far && call.is_far[min(i * HELPER_THREADS + t, EXPERTS - 1)];
    const unsigned weight_bits = call.weights.load_bits(call.weights.at(token, min(t, TOP_K - 1)));
#pragma unroll
    for (int i = 0; i < LOADS; i++) ids[i] = call.expert(token, min((i * HELPER_THREADS + t) / QUADS, TOP_K - 1));
#pragma unroll
    for (int i = 0; i < FLAGS; i++) is_far[i * HELPER_THREADS + t] = far[i];
    if (t < TOP_K) weights[t] = call.weights.to_float(weight_bits);
    __syncthreads();
    wait_for_previous_kernel();

    const float addend = call.addend && t < WARP ? __ldcg(call.addend + token * HIDDEN + blockIdx.x * WARP + t) : 0;
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        const int k = (i * HELPER_THREADS + t) / QUADS;
        if (k >= TOP_K) break;
        const float* rows = ids[i] >= 0 && is_far[ids[i]] ? call.far_rows : call.rows;
        ((float4*)values[k])[t % QUADS] = __ldcg((const float4*)(rows + (token * TOP_K + k) * HIDDEN) + blockIdx.x * QUADS + t % QUADS);
        if (ids[i] < 0 && t % QUADS == 0) weights[k] = call.refuse();
    }
    __syncthreads();
    if (t >= WARP) return;

    float total = 0;
#pragma unroll
    for (int k = 0; k < TOP_K; k++) total = add_expert(total, weights[k], values[k][t]);
    call.y.store(call.y.at(token, blockIdx.x * WARP + t), total + addend);
}

// The same for a prompt, where bytes count and not latency. The grid is (HIDDEN / 4 / threads, 1, tokens).
KERNEL(HELPER_THREADS) combine_prompt(Call call) {
    __shared__ const float* rows[TOP_K];
    __shared__ float weights[TOP_K];
    const int t = threadIdx.x, token = blockIdx.z, first = 4 * (blockIdx.x * blockDim.x + t);
    let_next_kernel_start();

    for (int k = t; k < TOP_K; k += blockDim.x) {
        const int id = call.expert(token, k);
        weights[k] = id < 0 ? call.refuse() : call.weights.to_float(call.weights.load_bits(call.weights.at(token, k)));
        rows[k] = (id >= 0 && call.is_far && call.is_far[id] ? call.far_rows : call.rows) + size_t(token * TOP_K + k) * HIDDEN;
    }
    __syncthreads();
    wait_for_previous_kernel();
    if (first >= HIDDEN) return;

    const float4 addend = call.addend ? __ldcg((const float4*)(call.addend + size_t(token) * HIDDEN + first)) : float4{};
    float totals[4] = {};
#pragma unroll 10
    for (int k = 0; k < TOP_K; k++) {
        const float4 quad = __ldcg((const float4*)(rows[k] + first));
        const float values[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int i = 0; i < 4; i++) totals[i] = add_expert(totals[i], weights[k], values[i]);
    }
    const float results[4] = {totals[0] + addend.x, totals[1] + addend.y, totals[2] + addend.z, totals[3] + addend.w};
    call.y.store_quad(call.y.at(token, first), results);
}
