// What the first half of a mix leaves for the second. A stream's norm needs all of it, so its factor comes last.

struct alignas(16) StreamSums {
    float down[RANK], inject[WARP - 1];  // the products of these matrices' columns with the stream
    float factor;
};

INLINE StreamSums* sums_of(const Arguments& a, size_t row) { return (StreamSums*)a.sums + row * STREAMS; }

// Puts the row's shares of the next y, if there is one.
INLINE void store_shares(const Arguments& a, float* shares, size_t row) {
    if (!shares || threadIdx.x >= STREAMS) return;
    const StreamSums* sums = sums_of(a, row);
    float sum = 0;
#pragma unroll
    for (int s = 0; s < STREAMS; s++) sum = fmaf(__ldcg(sums[s].inject + threadIdx.x), __ldcg(&sums[s].factor), sum);
    shares[row * WARP + threadIdx.x] = 2 * sigmoid(sum * (1.0f / STREAMS));
}
