// All of a tile that depends neither on the state nor on the values: its queries and keys at a length of 1, and for
// each value head the faded inverse and scores, and the gates. None of those exceeds 1, so float16 holds them.
// The grid is (KEY_HEADS, tiles of the longest segment, segments).

constexpr int PITCH = TILE + 1, GROUP = VALUE_HEADS / KEY_HEADS;

// A token keeps at least 2 to this power of the state, so that a sum of such powers stays exact enough to subtract.
constexpr float LEAST_POWER = -40;

struct Preparing {
    uint4 planes[KEY_HEAD_PLANES * PITCH];
    float4 dots[2][TILE][TILE / 4 + 1];  // of the queries, and of the keys, with the keys, by seat
};

INLINE void convolve_vectors(const Arguments& a, const Segment& segment, int key_head, int first, Preparing& shared) {
    constexpr int QUADS = HEAD_DIM / 4, RUNS = TILE / RUN;
#pragma unroll 1
    for (int at = threadIdx.x; at < 2 * RUNS * QUADS; at += THREADS) {
        const int quad = at % QUADS, token = at / QUADS % RUNS * RUN, vector = at / QUADS / RUNS;
        Run<float4> run(a, (vector * KEY_HEADS + key_head) * HEAD_DIM + 4 * quad);
        float results[RUN][4];
        run.load(a, segment, first + token, first + token == 0);
        run.convolve(results);
#pragma unroll
        for (int n = 0; n < RUN; n++) {
            const float4 x = {results[n][0], results[n][1], results[n][2], results[n][3]};
            const float4 unit = x * rsqrtf(lanes_float_sum<QUADS>(squares_of(x)) + DELTA_EPSILON);
            uint4* chunk = shared.planes + (vector * VECTOR_PLANES + quad / 2) * PITCH + seat_of(token) + seat_of(n);
            ((uint2*)chunk)[quad % 2] = {pack_halves(unit.x, unit.y), pack_halves(unit.z, unit.w)};
        }
    }
}

INLINE void multiply_vectors(Preparing& shared) {
    static_assert(WARPS == 4, "a warp has half of the queries or of the keys");
    const int lane = threadIdx.x % WARP, vector = threadIdx.x / WARP / 2, first_seat = threadIdx.x / WARP % 2 * 16;
    unsigned rows[HEAD_DIM / 16][4];
    float sums[TILE / 8][4] = {};
#pragma unroll
    for (int step = 0; step < HEAD_DIM / 16; step++)
        load_matrices<false>(rows[step], shared.planes + (vector * VECTOR_PLANES + 2 * step) * PITCH + first_seat, lane / 16 * PITCH + lane % 16);
    add_seat_products<PITCH>(sums, rows, shared.planes + KEYS * PITCH);
#pragma unroll
    for (int i = 0; i < TILE / 4; i++) {
        const float* pair = sums[i / 2] + i % 2 * 2;
        ((float2*)shared.dots[vector][first_seat + i % 2 * 8 + lane / 4])[i / 2 * 4 + lane % 4] = {pair[0], pair[1]};
    }
}

// Each lane finds its seat's row of the inverse, by substitution in float32.
INLINE void invert(float (&row)[TILE], float beta, const Preparing& shared) {
#pragma unroll
    for (int seat = 0; seat < TILE; seat++) row[seat] = seat == threadIdx.x % WARP;
#pragma unroll
    for (int token = TILE - 1; token > 0; token--) {
        const float factor = -row[seat_of(token)] * __shfl_sync(ALL_LANES, beta, seat_of(token));
#pragma unroll
        for (int quad = 0; quad < TILE / 4; quad++) {
            if (seat_of(4 * quad) >= token) continue;
            const float4 dots = shared.dots[1][seat_of(token)][quad];
#pragma unroll
            for (int i = 0, seat = 4 * quad; i < 4; i++, seat++)
                if (seat_of(seat) < token) row[seat] = fmaf(factor, ((const float*)&dots)[i], row[seat]);
        }
    }
}

INLINE uint4 chunk_of_halves(const float (&x)[8]) {
    return {pack_halves(x[0], x[1]), pack_halves(x[2], x[3]), pack_halves(x[4], x[5]), pack_halves(x[6], x[7])};
}

INLINE void prepare_value_head(const Arguments& a, const Prepared& tile, int row, int head, const Preparing& shared) {
    float beta = 0, power = 0;
    if (tile.has_token()) {
        const size_t at = size_t(row) * GATE_STRIDE + head;
        beta = sigmoid(__ldcg(a.beta + at));
        power = LOG2_E * log_of_kept_share(__ldcg(a.alpha + at) + __ldg(a.alpha_bias + head), __ldg(a.rate + head));
        if (power < LEAST_POWER) power = LEAST_POWER;
    }
#pragma unroll
    for (int step = 1; step < TILE; step *= 2) {
        const float earlier = __shfl_sync(ALL_LANES, power, seat_of(max(tile.token - step, 0)));
        if (tile.token >= step) power += earlier;
    }
    const float last_power = __shfl_sync(ALL_LANES, power, seat_of(TILE - 1));
    if (tile.has_token()) (Gates&)tile.of_value_head(head, GATES) = {beta, fast_exp2(power), fast_exp2(last_power - power), fast_exp2(last_power)};

    float inverse[TILE];
    invert(inverse, beta, shared);
#pragma unroll
    for (int plane = 0; plane < SQUARE_PLANES; plane++) {
        const float4 dots[2] = {shared.dots[0][threadIdx.x % WARP][2 * plane], shared.dots[0][threadIdx.x % WARP][2 * plane + 1]};
        float faded[8], rest[8], scores[8];
#pragma unroll
        for (int i = 0, seat = 8 * plane; i < 8; i++, seat++) {
            const float since = power - __shfl_sync(ALL_LANES, power, seat), fading = seat_of(seat) <= tile.token ? fast_exp2(since) : 0;
            faded[i] = fading * inverse[seat], rest[i] = rest_of_half(faded[i]);
            scores[i] = fading * ((const float*)dots)[i];
        }
        if (!tile.has_token()) continue;
        tile.of_value_head(head, INVERSE + plane) = chunk_of_halves(faded);
        tile.of_value_head(head, INVERSE_REST + plane) = chunk_of_halves(rest);
        tile.of_value_head(head, SCORES + plane) = chunk_of_halves(scores);
    }
}

INLINE void delta_prepare(const Arguments& a) {
    __shared__ Preparing shared;
    const int warp = threadIdx.x / WARP, key_head = blockIdx.x, first = blockIdx.y * TILE;
    wait_for_previous_kernel();  // the next must not start early, or its long blocks would crowd on the first free multiprocessors
    const Segment segment = a.batch->segments[blockIdx.z];
    if (first >= segment.rows) return;
    const Prepared tile(a, segment, first);

    convolve_vectors(a, segment, key_head, first, shared);
    __syncthreads();
    if (tile.has_token())
#pragma unroll
        for (int i = 0, plane = warp; i < KEY_HEAD_PLANES / WARPS; i++, plane += WARPS)
            tile.of_key_head(key_head, plane) = shared.planes[plane * PITCH + threadIdx.x % WARP];
    multiply_vectors(shared);
    __syncthreads();
#pragma unroll 1
    for (int member = warp; member < GROUP; member += WARPS)
        prepare_value_head(a, tile, segment.first_row + first + tile.token, TILED ? member * KEY_HEADS + key_head : key_head * GROUP + member, shared);
}
