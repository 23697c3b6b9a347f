// Flash attention for a prompt, whose keys and values `append` has cached. A *line* is one token with one of a KV
// head's query heads, so a group shares each tile of KEYS tokens. A warp has WARP_TILES × 16 lines, and the grid is
// (KV_HEADS, enough for the longest segment's lines, segments). Tiles start at multiples of KEYS, and one that a line
// cannot see adds exact zeros, so its bits do not depend on how the prompt is cut.

constexpr int WARP_LINES = WARP_TILES * 16, BLOCK_LINES = THREADS / WARP * WARP_LINES;

// Chunks change places within runs of eight, so that eight rows' lie in different banks.
INLINE int spread(int row, int chunk) { return row * HEAD_CHUNKS + (chunk ^ row & 7); }

// Tokens from the `count`-th on become zeros, since what lies there may be NaN.
INLINE void copy_tile(uint4* target, const uint4* source, int count) {
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < ceil_div(KEYS * HEAD_CHUNKS, THREADS); i++, at += THREADS) {
        if (KEYS * HEAD_CHUNKS % THREADS && at >= KEYS * HEAD_CHUNKS) break;
        uint4* chunk = target + spread(at / HEAD_CHUNKS, at % HEAD_CHUNKS);
        if (at < count * HEAD_CHUNKS) copy_chunk(chunk, source + at);
        else *chunk = {};
    }
    commit_copies();
}

// A lane has lines g and g + 8 of each of its warp's tiles.
struct Lines {
    float sums[WARP_TILES][CACHED_DIM / 8][4] = {}, scores[WARP_TILES][KEYS / 8][4];
    float peaks[WARP_TILES][2], totals[WARP_TILES][2] = {};

    INLINE Lines() {
#pragma unroll
        for (int i = 0; i < 2 * WARP_TILES; i++) peaks[i / 2][i % 2] = NO_PEAK;
    }

    static INLINE int line(int tile, int half) { return threadIdx.x / WARP * WARP_LINES + 16 * tile + 8 * half + threadIdx.x % WARP / 4; }

    INLINE void score(const uint4* queries, const uint4* keys) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int i = 0; i < WARP_TILES * KEYS / 2; i++) scores[i / (KEYS / 2)][i / 4 % (KEYS / 8)][i % 4] = 0;
#pragma unroll
        for (int chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
            unsigned q[WARP_TILES][4];
#pragma unroll
            for (int tile = 0; tile < WARP_TILES; tile++)
                load_matrices<false>(q[tile], queries + (threadIdx.x / WARP * WARP_LINES + 16 * tile) * HEAD_CHUNKS, spread(lane % 16, chunk + lane / 16));
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2) {
                unsigned k[4];
                load_matrices<false>(k, keys + 8 * n * HEAD_CHUNKS, spread(lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
#pragma unroll
                for (int tile = 0; tile < WARP_TILES; tile++)
                    add_products(scores[tile][n], q[tile], k[0], k[1]), add_products(scores[tile][n + 1], q[tile], k[2], k[3]);
            }
        }
    }

    // position_of(line) is counted from the tile's first key.
    template <class PositionOf> INLINE void mask(PositionOf position_of) {
#pragma unroll
        for (int i = 0; i < 2 * WARP_TILES; i++) {
            const int ahead = position_of(line(i / 2, i % 2)) - threadIdx.x % 4 * 2;
#pragma unroll
            for (int key = 0; key < KEYS / 4; key++) {
                const int age = ahead - key / 2 * 8 - key % 2;
                if (age < 0 || (WINDOW_LENGTH && age >= WINDOW_LENGTH)) scores[i / 2][key / 2][i % 2 * 2 + key % 2] = minus_infinity();
            }
        }
    }

    // Turns the scores into weights. Peaks soon stop rising, and the sums then need no fading.
    INLINE void weigh() {
        float fadings[2 * WARP_TILES];
        bool risen = false;
#pragma unroll
        for (int i = 0; i < 2 * WARP_TILES; i++) {
            const auto score = [&](int key) -> float& { return scores[i / 2][key / 2][i % 2 * 2 + key % 2]; };
            float& peak = peaks[i / 2][i % 2];
            float new_peak = peak, total = 0;
#pragma unroll
            for (int key = 0; key < KEYS / 4; key++) new_peak = fmaxf(new_peak, score(key));
            new_peak = lanes_float_max<4>(new_peak);
            fadings[i] = fast_exp2(peak - new_peak), risen |= new_peak != peak, peak = new_peak;
#pragma unroll
            for (int key = 0; key < KEYS / 4; key++) total += score(key) = fast_exp2(score(key) - peak);
            totals[i / 2][i % 2] = fmaf(totals[i / 2][i % 2], fadings[i], total);
        }
        if (!__any_sync(ALL_LANES, risen)) return;
#pragma unroll
        for (int tile = 0; tile < WARP_TILES; tile++)
#pragma unroll
            for (int i = 0; i < CACHED_DIM / 2; i++) sums[tile][i / 4][i % 4] *= fadings[2 * tile + i % 4 / 2];
    }

    INLINE void add_values(const uint4* values) {
        const int lane = threadIdx.x % WARP;
#pragma unroll
        for (int n = 0; n < KEYS / 8; n += 2) {
            unsigned weights[WARP_TILES][4];
#pragma unroll
            for (int i = 0; i < 4 * WARP_TILES; i++) {
                const float* pair = scores[i / 4][n + i / 2 % 2] + i % 2 * 2;
                weights[i / 4][i % 4] = pack_halves(pair[0], pair[1]);
            }
#pragma unroll
            for (int chunk = 0; chunk < HEAD_CHUNKS; chunk += 2) {
                unsigned v[4];
                load_matrices<true>(v, values + 8 * n * HEAD_CHUNKS, spread(lane % 16, chunk + lane / 16));
#pragma unroll
                for (int tile = 0; tile < WARP_TILES; tile++)
                    add_products(sums[tile][chunk], weights[tile], v[0], v[1]), add_products(sums[tile][chunk + 1], weights[tile], v[2], v[3]);
            }
        }
    }
};

INLINE void attend_prompt(const Arguments& a) {
    constexpr int STRIDE = ceil_div(HEADS * HEAD_DIM, WARP) * WARP;
    uint4 *queries = dynamic_shared(), *keys = queries + BLOCK_LINES * HEAD_CHUNKS, *values = keys + KEYS * HEAD_CHUNKS;
    wait_for_previous_kernel();
    let_next_kernel_start();

    // The last lines have the most to do, so they start first.
    const Segment segment = a.batch->segments[blockIdx.z];
    const int kv_head = blockIdx.x, first_line = (gridDim.y - 1 - blockIdx.y) * BLOCK_LINES, count = min(segment.rows * GROUP - first_line, BLOCK_LINES);
    if (count <= 0) return;
    const auto token_of = [&](int line) { return (first_line + min(line, count - 1)) / GROUP; };
    const auto head_of = [&](int line) { return kv_head * GROUP + (first_line + min(line, count - 1)) % GROUP; };
    const int earliest = segment.position + token_of(0), end = segment.position + token_of(count - 1) + 1;

#pragma unroll 4
    for (int at = threadIdx.x; at < BLOCK_LINES * HEAD_CHUNKS; at += THREADS) {
        const int line = at / HEAD_CHUNKS, chunk = at % HEAD_CHUNKS;
        copy_chunk(queries + spread(line, chunk), a.queries + (size_t(segment.first_row + token_of(line)) * HEADS + head_of(line)) * HEAD_CHUNKS + chunk);
    }
    int first = oldest_seen_from(earliest) / KEYS * KEYS;
    const uint4* tile = key_in(a, page_of(a, segment.sequence, first), kv_head, first);
    copy_tile(keys, tile, end - first);

    Lines lines;
#pragma unroll 1
    for (; first < end; first += KEYS) {
        const int next_page = page_of(a, segment.sequence, min(first + KEYS, end - 1));
        await_copies<0>();
        __syncthreads();
        copy_tile(values, tile + SIDE_CHUNKS, end - first);
        lines.score(queries, keys);
        if (first + KEYS > earliest + 1 || first < oldest_seen_from(end - 1)) lines.mask([&](int line) { return segment.position + token_of(line) - first; });
        await_copies<0>();
        __syncthreads();
        tile = key_in(a, next_page, kv_head, first + KEYS);
        if (first + KEYS < end) copy_tile(keys, tile, end - first - KEYS);
        lines.weigh();
        lines.add_values(values);
    }

#pragma unroll
    for (int i = 0; i < 2 * WARP_TILES; i++) {
        const int line = Lines::line(i / 2, i % 2);
        const float sink = a.sinks ? fast_exp2(fmaf(__ldg(a.sinks + head_of(line)), LOG2_E, -lines.peaks[i / 2][i % 2])) : 0;
        const float factor = __fdividef(1, lanes_float_sum<4>(lines.totals[i / 2][i % 2]) + sink);
        const size_t at = size_t(segment.first_row + token_of(line)) * STRIDE + head_of(line) * HEAD_DIM + threadIdx.x % 4 * 2;
#pragma unroll
        for (int n = 0; n < HEAD_DIM / 8; n++) {
            const float* sums = lines.sums[i / 2][n] + i % 2 * 2;
            float2 factors = {factor, factor};
            if constexpr (GATED) {
                const float2 gate = __ldcg((const float2*)(a.gate + at + 8 * n));
                factors = {factor * sigmoid(gate.x), factor * sigmoid(gate.y)};
            }
            if (line < count) *(float2*)(a.y + at + 8 * n) = {factors.x * sums[0], factors.y * sums[1]};
        }
    }
}
