// Each token's row of the table, which may lie in host memory. A block has one token, and a thread one block of weights.

template <class M> INLINE void embed(const Arguments& a) {
    using Type = typename M::Type;
    Type::load_books(threadIdx.x, THREADS);
    if (Type::BOOK_BYTES) __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    const int token = __ldcg(&a.batch->rows[blockIdx.x].token);
#pragma unroll 1
    for (int block = threadIdx.x; block < M::ROW_BLOCKS; block += THREADS) {
        unsigned w[M::BLOCK_WORDS];
        load_block<Type, 0>(w, a.table + M::start(token, block), token % TILE_ROWS);
        float4* y = (float4*)(a.y + (size_t(blockIdx.x) * M::ROW_BLOCKS + block) * Type::WEIGHTS);
#pragma unroll
        for (int part = 0; part < Type::WEIGHTS / PART; part++) {
            float weights[PART];
            dequantise_part<Type>(w, part, weights);
#pragma unroll
            for (int i = 0; i < PART; i += 4) *y++ = float4{weights[i], weights[i + 1], weights[i + 2], weights[i + 3]} * SCALE;
        }
    }
}
