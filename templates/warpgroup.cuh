// sm_90's own product for bfloat16. Four warps multiply 16 rows each by the same columns, which the tensor cores
// read from an InputStage themselves. Rows and sums lie in the lanes as in mma.cuh.

constexpr bool WARPGROUPS = ARCH == 90;

#if ARCH == 90
#define SUMS_OF_8(n) "+f"(d[n][TILE][0]), "+f"(d[n][TILE][1]), "+f"(d[n][TILE][2]), "+f"(d[n][TILE][3])
#define SUMS_OF_32(n) SUMS_OF_8(n), SUMS_OF_8(n + 1), SUMS_OF_8(n + 2), SUMS_OF_8(n + 3)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(columns)

// Starts adding the products with PIECE columns to d.
template <int TILE, int PIECE> INLINE void start_products(float (*d)[2][4], const unsigned (&a)[4], size_t columns) {
    if constexpr (PIECE == 64)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
                     "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                     "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;" : SUMS_OF_32(0), SUMS_OF_32(4) : OPERANDS);
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
                     : SUMS_OF_8(0), SUMS_OF_8(1) : OPERANDS);
}

// A step's products, during which `meanwhile` runs. `rows` are by 16-deep slice, term and tile.
// A kernel must keep to one size of piece, or the assembler waits after each.
template <int WIDTH, int PIECE, int SLICES, int TERMS, class Meanwhile>
INLINE void multiply_as_warpgroup(float (*sums)[2][4], const Mma<false>::Rows (&rows)[SLICES][TERMS][2], int slices, const uint4* stage, Meanwhile meanwhile) {
    // In chunks: the start, and 64 from eight columns to the next eight. Bit 62 names InputStage's order of chunks.
    const size_t columns = 1ull << 62 | 64ull << 32 | 1 << 16 | (shared_address(stage) >> 4 & 0x3fff);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
        for (int i = 0; i < TERMS * WIDTH / PIECE; i++) {
            if (slice >= slices) break;
            const int term = i % TERMS, first = i / TERMS * PIECE;
            start_products<0, PIECE>(sums + first / 8, rows[slice][term][0].words, columns + 8 * first + 2 * slice);
            start_products<1, PIECE>(sums + first / 8, rows[slice][term][1].words, columns + 8 * first + 2 * slice);
        }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    meanwhile();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
    for (int i = 0; i < WIDTH; i++) asm volatile("" : "+f"(sums[i / 8][i / 4 % 2][i % 4]) :: "memory");
}
#endif
