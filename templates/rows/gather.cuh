// Takes the rows that are a step's outputs on to the head. The grid is (QUADS / threads, outputs).

INLINE void gather(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad < QUADS) a.y[blockIdx.y * QUADS + quad] = __ldcg(a.x + size_t(__ldcg(a.batch->outputs + blockIdx.y)) * QUADS + quad);
}
