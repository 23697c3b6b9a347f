// Adds what the n-gram table recalls to the streams.

// All but the convolution, whose input it leaves. The grid is (rows, STREAMS).
INLINE void recall_gate(const Arguments& a) {
    const size_t row = blockIdx.x, own = row * STREAMS + blockIdx.y;
    const Quads norms = Quads::of_weights(a.query_norm, blockIdx.y) * Quads::of_weights(a.key_norm, blockIdx.y);
    const Quads value_norm = Quads::of_weights(a.value_norm, blockIdx.y);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Quads x = Quads::of_values(a.x, own), key = Quads::of_values(a.key, own), value = Quads::of_values(a.value, row);
    float sums[4] = {x.dot(x), key.dot(key), value.dot(value), x.dot(key * norms)};
    sum_over_block(sums);
    const float agreement = sums[3] * norm_factor(sums[0]) * norm_factor(sums[1]) * rsqrtf(HIDDEN);
    const float share = sigmoid(sqrtf(fmaxf(fabsf(agreement), LEAST_AGREEMENT)) * ((agreement > 0) - (agreement < 0)));
    (x + value * share).store(a.y, own);
    (value * value_norm * (share * norm_factor(share * share * sums[2]))).store(a.inputs, own);
}

// A sequence keeps the latest inputs in a ring, by position. The block of a segment's first row does all the rows that
// read the ring, and then fills it. The grid is (enough for a row's quads, rows).
INLINE void recall_convolve(const Arguments& a) {
    constexpr int ROW_QUADS = STREAMS * QUADS, REACH = (TAPS - 1) * DILATION;
    const int quad = min(int(blockIdx.x * THREADS + threadIdx.x), ROW_QUADS - 1);
    float4 taps[TAPS];
#pragma unroll
    for (int i = 0; i < TAPS; i++) {
        const float* tap = a.taps + 4 * quad * TAPS + i;
        taps[i] = {__ldg(tap), __ldg(tap + TAPS), __ldg(tap + 2 * TAPS), __ldg(tap + 3 * TAPS)};
    }
    const Segment segment = segment_of(a, blockIdx.y);
    const int own = blockIdx.y - segment.first_row;
    float4* ring = (float4*)__cvta_global_to_generic(__ldcg(a.states + segment.sequence) + a.state_offset);
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (blockIdx.x * THREADS + threadIdx.x >= ROW_QUADS || (own > 0 && own < REACH)) return;

    const size_t first = size_t(segment.first_row) * ROW_QUADS + quad;
    const auto input = [&](int n) { return __ldcg((const float4*)a.inputs + first + n * ROW_QUADS); };
    const auto in_ring = [&](int n) { return ring + (segment.position + n) % RECENT_ROWS * ROW_QUADS + quad; };
#pragma unroll 1
    for (int n = own; n == own || (own == 0 && n < min(REACH, segment.rows)); n++) {
        float4 *y = (float4*)a.y + first + n * ROW_QUADS, sum = {};
#pragma unroll
        for (int i = 0, at = n - REACH; i < TAPS; i++, at += DILATION)
            if (segment.position + at >= 0) sum = sum + taps[i] * (at < 0 ? __ldcg(in_ring(at)) : input(at));
        *y = __ldcg(y) + float4{silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w)};
    }
    if (own == 0)
        for (int n = max(segment.rows - RECENT_ROWS, 0); n < segment.rows; n++) *in_ring(n) = input(n);
}
