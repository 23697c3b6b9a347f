// Each token's rows of the n-gram table, which the host has gathered as the file has them. A block has one token, and
// a thread one block of weights.

template <class M> INLINE void ngrams(const Arguments& a) {
    using Type = typename M::Type;
    __shared__ uint4 chunks[ROW_CHUNKS];
    for (int i = threadIdx.x; i < ROW_CHUNKS; i += THREADS) chunks[i] = __ldcv(a.gathered + size_t(blockIdx.x) * ROW_CHUNKS + i);
    Type::load_books(threadIdx.x, THREADS);
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

#pragma unroll 1
    for (int block = threadIdx.x; block < M::ROW_BLOCKS; block += THREADS) {
        const unsigned char* bytes = (const unsigned char*)chunks + block * Type::BYTES;
        unsigned w[M::BLOCK_WORDS] = {};
#pragma unroll
        for (int i = 0; i < Type::BYTES; i++) w[i / 4] |= unsigned(bytes[(i + Type::LEAD_BYTES) % Type::BYTES]) << i % 4 * 8;
        store_weights<Type>(w, a.y + (size_t(blockIdx.x) * M::ROW_BLOCKS + block) * Type::WEIGHTS, 1);
    }
}
