// Products of float16 on any card. Lane 4g + t has rows g and g + 8 of `a` and `d`, and column g of `b`, as
// mma.m16n8k16 has them. Where a card lacks an instruction, lanes get their operands by shuffles.

INLINE void add_products(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    const unsigned b[2] = {b0, b1};
#if ARCH >= 80
    mma_m16n8k16_f16(d, a, b);
#elif ARCH >= 75
    mma_m16n8k8_f16(d, a, b), mma_m16n8k8_f16(d, a + 2, b + 1);
#else
    const int lane = threadIdx.x % WARP;
#pragma unroll 1
    for (int t = 0; t < 4; t++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
            unsigned rows[2], columns[2];
#pragma unroll
            for (int i = 0; i < 2; i++)
                rows[i] = __shfl_sync(ALL_LANES, a[2 * half + i], lane / 4 * 4 + t), columns[i] = __shfl_sync(ALL_LANES, b[half], lane % 4 * 8 + 4 * i + t);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                d[i] = fmaf(half_from_bits(rows[i / 2]), half_from_bits(columns[i % 2]), d[i]);
                d[i] = fmaf(half_from_bits(rows[i / 2] >> 16), half_from_bits(columns[i % 2] >> 16), d[i]);
            }
        }
#endif
}

// Four matrices of 8 × 8 from shared memory. Lane l names chunk `at` as row l % 8 of matrix l / 8.
template <bool TRANSPOSED> INLINE void load_matrices(unsigned (&words)[4], const uint4* chunks, int at) {
#if ARCH >= 75
    TRANSPOSED ? ldmatrix_x4_trans(words, chunks + at) : ldmatrix_x4(words, chunks + at);
#else
    const int g = threadIdx.x % WARP / 4, t = threadIdx.x % 4;
    const auto row = [&](int lane) { return chunks + __shfl_sync(ALL_LANES, at, lane); };
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (!TRANSPOSED) {
            words[i] = ((const unsigned*)row(8 * i + g))[t];
            continue;
        }
        const unsigned low = ((const unsigned short*)row(8 * i + 2 * t))[g], high = ((const unsigned short*)row(8 * i + 2 * t + 1))[g];
        words[i] = low | high << 16;
    }
#endif
}
