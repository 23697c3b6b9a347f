// sm_90's own product for bfloat16. Four warps multiply 16 rows each by the same columns, which the tensor cores
// read from an InputStage themselves. Rows and sums lie in the lanes as in mma.cuh.

constexpr bool WARPGROUPS = ARCH == 90;

#if ARCH == 90
// A step's products, during which `meanwhile` runs. `rows` are by 16-deep slice, term and tile.
// A kernel must keep to one size of piece, or the assembler waits after each.
template <int WIDTH, int PIECE, int SLICES, int TERMS, class Meanwhile>
INLINE void multiply_as_warpgroup(float (*sums)[2][4], const Mma<false>::Rows (&rows)[SLICES][TERMS][2], int slices, const uint4* stage, Meanwhile meanwhile) {
    // In chunks: the start, and 64 from eight columns to the next eight. Bit 62 names InputStage's order of chunks.
    const size_t columns = 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(stage) >> 4 & 0x3fff);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
        for (int i = 0; i < TERMS * WIDTH / PIECE; i++) {
            if (slice >= slices) break;
            const int term = i % TERMS, first = i / TERMS * PIECE;
            wgmma_bf16<0, PIECE>(sums + first / 8, rows[slice][term][0].words, columns + 8 * first + 2 * slice);
            wgmma_bf16<1, PIECE>(sums + first / 8, rows[slice][term][1].words, columns + 8 * first + 2 * slice);
        }
    wgmma_commit();
    meanwhile();
    wgmma_wait();
#pragma unroll
    for (int i = 0; i < WIDTH; i++) wgmma_result(sums[i / 8][i / 4 % 2][i % 4]);
}
#endif
