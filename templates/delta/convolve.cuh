// A prompt's rows as `delta_scan` takes them: laid out as recent rows, after the convolution, with queries and keys
// at their lengths, and with each head's kept share and beta. A warp has RUN_ROWS rows of one vector, or of the gates.
// The grid is (enough for those, runs of the longest segment, segments).

INLINE void delta_convolve(const Arguments& a) {
    constexpr int VECTORS = CHANNELS / HEAD_DIM, LANE_CHANNELS = HEAD_DIM / WARP;
    const int lane = threadIdx.x % WARP, vector = blockIdx.x * (THREADS / WARP) + threadIdx.x / WARP;
    wait_for_previous_kernel();  // the scan must not start early, or its long blocks would crowd on the first free multiprocessors
    const Segment segment = a.batch->segments[blockIdx.z];
    const int first = blockIdx.y * RUN_ROWS, count = min(segment.rows - first, RUN_ROWS);
    const size_t first_row = segment.first_row + first;
    if (count <= 0 || vector > VECTORS) return;

    if (vector == VECTORS) {
        for (int i = lane; i < count * VALUE_HEADS; i += WARP) {
            const int head = i % VALUE_HEADS;
            const size_t row = first_row + i / VALUE_HEADS, at = row * GATE_STRIDE + head;
            const float kept = kept_share(__ldcg(a.alpha + at) + __ldg(a.alpha_bias + head), __ldg(a.rate + head));
            ((float2*)(a.convolved + row * ROW_FLOATS + CHANNELS))[head] = {kept, sigmoid(__ldcg(a.beta + at))};
        }
        return;
    }

    const State& state = state_of(a, segment.sequence);
    Convolution convolutions[LANE_CHANNELS];
    float inputs[RUN_ROWS][LANE_CHANNELS];
#pragma unroll
    for (int i = 0, channel = vector * HEAD_DIM + lane; i < LANE_CHANNELS; i++, channel += WARP) {
        const auto input = [&](int n) { return __ldcg(a.mixed + (first_row + n) * CHANNELS + channel); };
        convolutions[i].load_taps(a, channel);
#pragma unroll
        for (int n = 1 - TAPS; n < 0; n++) convolutions[i].see(first + n < 0 ? recent_input(state, segment.position + first + n, channel) : input(n));
#pragma unroll
        for (int n = 0; n < RUN_ROWS; n++) inputs[n][i] = n < count ? input(n) : 0;
    }
#pragma unroll
    for (int n = 0; n < RUN_ROWS; n++) {
        float results[LANE_CHANNELS], squares = 0;
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++) {
            convolutions[i].see(inputs[n][i]);
            results[i] = convolutions[i].result(), squares = fmaf(results[i], results[i], squares);
        }
        const float unit = rsqrtf(lanes_float_sum<WARP>(squares) + DELTA_EPSILON);
        const float factor = vector < KEY_HEADS ? unit * QUERY_SCALE : vector < 2 * KEY_HEADS ? unit : 1;
#pragma unroll
        for (int i = 0; i < LANE_CHANNELS; i++)
            if (n < count) a.convolved[(first_row + n) * ROW_FLOATS + vector * HEAD_DIM + i * WARP + lane] = results[i] * factor;
    }
}
