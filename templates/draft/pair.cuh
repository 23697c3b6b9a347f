// The embedding and one stream of the hidden row, each through its norm, side by side. The grid is (rows, 2).
INLINE void pair(const Arguments& a) {
    const size_t row = blockIdx.x;
    const Quads norm = blockIdx.y ? Quads::of_weights(a.hidden_norm, STREAM) : Quads::of_weights(a.embedded_norm, 0);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Quads x = blockIdx.y ? Quads::of_values(a.hidden, row * STREAMS + STREAM) : Quads::of_values(a.embedded, row);
    float squares[1] = {x.dot(x)};
    sum_over_block(squares);
    (x * norm * norm_factor(squares[0])).store(a.y, 2 * row + blockIdx.y);
}
