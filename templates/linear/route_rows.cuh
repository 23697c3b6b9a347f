// The choice for a window or a prompt. A warp has one row.

INLINE void route_rows(const Arguments& a) {
    const size_t row = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (row < a.rows) choose(a, a.logits, row);
}
