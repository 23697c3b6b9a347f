// A few rows that `prepare` has quantised. A thread's weights stay in registers while each row is multiplied.

template <class M, int INDEX> INLINE void multiply_window(const Arguments& a, Strand<M, INDEX>& own, Shares* shares) {
    using Type = typename M::Type;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (Type::BOOK_BYTES) __syncthreads();

#pragma unroll 1
    for (int first = 0; first < M::ROW_BLOCKS; first += M::STRANDS * M::BATCH) {
        if (first) M::load(own.w, own.chunks + first * M::PANEL_BYTES, own.row, first + own.strand);
#pragma unroll 1
        for (int token = 0; token < int(a.rows); token++) {
            const Input<Type>* input = (const Input<Type>*)a.inputs[INDEX] + token * M::PARTS;
            float total = first ? shares[token].own<M>() : 0;
#pragma unroll
            for (int i = 0, block = first + own.strand; i < M::BATCH; i++, block += M::STRANDS)
                if (M::exists(block)) total = add_block<Type>(total, own.w + i * M::BLOCK_WORDS, input + block * (Type::WEIGHTS / PART));
            shares[token].own<M>() = total;
        }
    }
    __syncthreads();
    for (int token = own.strand; token < int(a.rows); token += M::STRANDS)
        own.store(a, token, shares[token].total<M>(), __ldcg(a.factors + token), own.addend(a, token));
}

template <class... Matrices> INLINE void linear_window(const Arguments& a) {
    __shared__ Shares shares[WINDOW_TOKENS];
    with_strand<0, Matrices...>(a, blockIdx.x, [&](auto& own) { multiply_window(a, own, shares); });
}
