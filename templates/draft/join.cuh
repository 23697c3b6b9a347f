// Puts rows of QUADS side by side. The grid is (enough for QUADS, rows).

INLINE void join(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    const size_t row = blockIdx.y;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad >= QUADS) return;
#pragma unroll
    for (int part = 0; part < PARTS; part++) a.y[(row * PARTS + part) * QUADS + quad] = __ldcg(a.parts[part] + row * QUADS + quad);
}
