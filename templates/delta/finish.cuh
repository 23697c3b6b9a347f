// The norm and the gate of a prompt's results, in place, with a warp for each head. The last rows also go into the
// ring, for the next step's convolution. The grid is (enough for VALUE_HEADS, the longest segment, segments).

INLINE void delta_finish(const Arguments& a) {
    const int lane = threadIdx.x % WARP, head = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Segment segment = a.batch->segments[blockIdx.z];
    const int later = segment.rows - 1 - int(blockIdx.y), position = segment.position + blockIdx.y;
    const size_t row = segment.first_row + blockIdx.y;
    if (later < 0) return;

    State& state = state_of(a, segment.sequence);
    if (later < TAPS - 1)
        for (int channel = blockIdx.x * THREADS + threadIdx.x; channel < CHANNELS; channel += gridDim.x * THREADS)
            state.recent[position % RECENT_ROWS][channel] = __ldcg(a.mixed + row * CHANNELS + channel);
    if (head >= VALUE_HEADS) return;
    if (later == 0 && lane == 0) state.taken_in[head] = position + 1;

    const size_t at = row * WIDTH + head * HEAD_DIM + lane;
    float results[HEAD_DIM / WARP], gates[HEAD_DIM / WARP], squares = 0;
#pragma unroll
    for (int i = 0; i < HEAD_DIM / WARP; i++) {
        results[i] = __ldcg(a.y + at + i * WARP), gates[i] = __ldcg(a.gate + at + i * WARP);
        squares = fmaf(results[i], results[i], squares);
    }
    const float factor = rsqrtf(fmaf(lanes_float_sum<WARP>(squares), 1.0f / HEAD_DIM, EPSILON));
#pragma unroll
    for (int i = 0; i < HEAD_DIM / WARP; i++) a.y[at + i * WARP] = results[i] * factor * __ldg(a.norm + i * WARP + lane) * silu(gates[i]);
}
