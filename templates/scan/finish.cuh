// The gate and the norm of one group's heads. The grid is (rows, GROUPS). Only now do the rows go into the ring, since
// heads share the keys there.

INLINE void scan_finish(const Arguments& a) {
    constexpr int SIZE = WIDTH / GROUPS, OWN = ceil_div(SIZE, THREADS), WARPS = THREADS / WARP;
    __shared__ float sums[WARPS];
    const size_t row = blockIdx.x, first = row * WIDTH + blockIdx.y * SIZE;
    const int t = threadIdx.x;
    float numbers[OWN], norms[OWN], sum = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) norms[i] = __ldg(a.norm + blockIdx.y * SIZE + min(i * THREADS + t, SIZE - 1));
    wait_for_previous_kernel();
    let_next_kernel_start();

#pragma unroll
    for (int i = 0, at = t; i < OWN; i++, at += THREADS) {
        numbers[i] = at < SIZE ? __ldcg(a.y + first + at) * silu(__ldcg(a.gate + first + at)) : 0;
        sum = fmaf(numbers[i], numbers[i], sum);
    }
    sum = lanes_float_sum<WARP>(sum);
    if (t % WARP == 0) sums[t / WARP] = sum;
    __syncthreads();
    const float factor = rsqrtf(fmaf(lanes_float_sum<WARP>(t % WARP < WARPS ? sums[t % WARP] : 0), 1.0f / SIZE, EPSILON));
#pragma unroll
    for (int i = 0, at = t; i < OWN; i++, at += THREADS)
        if (at < SIZE) a.y[first + at] = numbers[i] * factor * norms[i];

    const Row own = a.batch->rows[row];
    if (row + RECENT_ROWS < a.rows && a.batch->rows[row + RECENT_ROWS].sequence == own.sequence) return;
    float* recent = state_of(a, own.sequence).recent[own.position % RECENT_ROWS];
#pragma unroll 4
    for (int place = blockIdx.y * THREADS + t; place < CHANNELS + HEADS; place += GROUPS * THREADS) recent[place] = __ldcg(new_input(a, row, place));
}
