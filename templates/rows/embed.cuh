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
        store_weights<Type>(w, a.y + (size_t(blockIdx.x) * M::ROW_BLOCKS + block) * Type::WEIGHTS, SCALE);
    }
}
