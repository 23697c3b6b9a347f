// For a window or a prompt: puts each row of x in the form that each type of matrix takes. A block has one row.

template <class... Matrices> INLINE void prepare(const Arguments& a) {
    __shared__ float squares[ROW_PARTS];
    const size_t row = blockIdx.x;
    InputRow x(a.norm);
    // A window's product reads only weights before its own wait, so those can be on their way even sooner.
    if (BEFORE_WINDOW) let_next_kernel_start();
    wait_for_previous_kernel();
    if (!BEFORE_WINDOW) let_next_kernel_start();

    x.load(a, row, squares);
    int i = 0;
    (x.write<Matrices>(FLOAT_TERMS, a.inputs[i++] + row * INPUT_ROW_BYTES<Matrices>), ...);
    if constexpr (RUNS > 1) return;
    __syncthreads();
    const float factor = InputRow::factor(squares);
    if (threadIdx.x == 0) a.factors[row] = factor;
    if (a.normed) x.store_normed(a.normed + row * COLUMNS, factor);
}
