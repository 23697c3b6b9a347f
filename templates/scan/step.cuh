// Takes one head's state through the recent rows that were kept, and on through one sequence's new rows. A prompt's
// stay in the state. Others stay only in the ring, so that they can be taken back. The grid is (HEADS, segments) for a
// prompt, and otherwise (HEADS, rows), where the block of a sequence's first row does all of its rows.

constexpr int NUMBERS = HEAD_DIM + 2 * STATE_DIM + 1, THREAD_NUMBERS = ceil_div(NUMBERS, THREADS);

struct alignas(16) Token {
    float numbers[NUMBERS];  // the value, the key, the query and the step
    float kept;
    float results[HEAD_DIM];
};

// One of a token's numbers, through the convolution.
struct Source {
    int place;
    float taps[TAPS], seen[TAPS] = {}, bias;

    INLINE void load(const Arguments& a, int head, int number) {
        const int side = (number - HEAD_DIM) / STATE_DIM, group = head / (HEADS / GROUPS);
        place = number < HEAD_DIM ? head * HEAD_DIM + number : side < 2 ? WIDTH + (side * GROUPS + group) * STATE_DIM + (number - HEAD_DIM) % STATE_DIM : CHANNELS + head;
        bias = __ldg(place < CHANNELS ? a.tap_bias + place : a.step_bias + head);
#pragma unroll
        for (int i = 0; i < TAPS; i++) taps[i] = place < CHANNELS ? __ldg(a.taps + place * TAPS + i) : i == TAPS - 1;
    }

    INLINE float next(float input) {
        float sum = bias;
#pragma unroll
        for (int i = 0; i < TAPS; i++) seen[i] = i + 1 < TAPS ? seen[i + 1] : input, sum = fmaf(taps[i], seen[i], sum);
        return place < CHANNELS ? silu(sum) : softplus(sum);
    }
};

INLINE void scan_step(const Arguments& a) {
    __shared__ Token tokens[TILE_TOKENS];
    const int t = threadIdx.x, head = blockIdx.x, own_row = t / PARTS, part = t % PARTS;
    Source sources[THREAD_NUMBERS];
#pragma unroll
    for (int i = 0; i < THREAD_NUMBERS; i++) sources[i].load(a, head, min(i * THREADS + t, NUMBERS - 1));
    const float rate = __ldg(a.rate + head), skip = __ldg(a.skip + head);
    wait_for_previous_kernel();
    let_next_kernel_start();

    const int first_row = IS_PROMPT ? a.batch->segments[blockIdx.y].first_row : blockIdx.y;
    const Row first = a.batch->rows[first_row];
    if (first_row && a.batch->rows[first_row - 1].sequence == first.sequence) return;
    int rows = IS_PROMPT ? a.batch->segments[blockIdx.y].rows : 1;
    while (!IS_PROMPT && first_row + rows < int(a.rows) && a.batch->rows[first_row + rows].sequence == first.sequence) rows++;
    State& state = state_of(a, first.sequence);
    const int start = first.position, end = start + rows, taken_in = start ? __ldcg(state.taken_in + head) : 0, lasting = IS_PROMPT ? end : start;
    const auto input = [&](int position, int place) {
        if (position < 0 || position >= end) return 0.0f;
        return __ldcg(position < start ? &state.recent[position % RECENT_ROWS][place] : new_input(a, first_row + position - start, place));
    };

    float4 own[PART_QUADS];
    const auto store = [&] {
#pragma unroll
        for (int i = 0; i < PART_QUADS; i++) state.heads[head][i][t] = own[i];
        if (t == 0) state.taken_in[head] = lasting;
    };
#pragma unroll
    for (int i = 0; i < PART_QUADS; i++) own[i] = taken_in ? __ldcg(&state.heads[head][i][t]) : float4{};
    if (!lasting) store();
#pragma unroll
    for (int i = 0; i < THREAD_NUMBERS; i++)
#pragma unroll
        for (int tap = 1; tap < TAPS; tap++) sources[i].seen[tap] = input(taken_in - TAPS + tap, sources[i].place);

#pragma unroll 1
    for (int tile = taken_in; tile < end; tile += TILE_TOKENS) {
        const int count = min(TILE_TOKENS, end - tile);
#pragma unroll
        for (int i = 0, number = t; i < THREAD_NUMBERS; i++, number += THREADS) {
            if (number >= NUMBERS) break;
            float inputs[TILE_TOKENS];
#pragma unroll
            for (int n = 0; n < TILE_TOKENS; n++) inputs[n] = input(tile + n, sources[i].place);
#pragma unroll
            for (int n = 0; n < TILE_TOKENS; n++) {
                if (n >= count) break;
                const float value = tokens[n].numbers[number] = sources[i].next(inputs[n]);
                if (number == NUMBERS - 1) tokens[n].kept = __expf(rate * value);
            }
        }
        __syncthreads();
#pragma unroll 1
        for (int n = 0; n < count; n++) {
            Token& token = tokens[n];
            const float4 *key = (const float4*)(token.numbers + HEAD_DIM) + part, *query = key + STATE_DIM / 4;
            const float value = token.numbers[own_row], change = value * token.numbers[NUMBERS - 1];
            float4 sums = {};
#pragma unroll
            for (int i = 0; i < PART_QUADS; i++) {
                const float4 s = own[i] * token.kept, k = key[i * PARTS], q = query[i * PARTS];
                own[i] = {fmaf(change, k.x, s.x), fmaf(change, k.y, s.y), fmaf(change, k.z, s.z), fmaf(change, k.w, s.w)};
                sums = {fmaf(own[i].x, q.x, sums.x), fmaf(own[i].y, q.y, sums.y), fmaf(own[i].z, q.z, sums.z), fmaf(own[i].w, q.w, sums.w)};
            }
            const float sum = lanes_float_sum<PARTS>((sums.x + sums.y) + (sums.z + sums.w));
            if (part == 0) token.results[own_row] = fmaf(skip, value, sum);
            if (tile + n + 1 == lasting) store();
        }
        __syncthreads();
#pragma unroll 1
        for (int n = max(start - tile, 0) + t / HEAD_DIM; n < count; n += PARTS)
            a.y[size_t(first_row + tile + n - start) * WIDTH + head * HEAD_DIM + t % HEAD_DIM] = tokens[n].results[t % HEAD_DIM];
    }
}
