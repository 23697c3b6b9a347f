// Finds each segment's match (formats/kernels/matches.py) for the text that ends with its accepted rows and the token after
// them. The grid is (SEARCH_BLOCKS, rows), so that one graph serves any segments, and the blocks of a segment's first row
// divide its history's tiles. The history lies in host memory and has the step's rows, so a block fetches its first tile
// and the text's ending while the tokens are still being chosen.

static_assert(MOST_MATCHED == WARP && LEAST_MATCHED == 2);
constexpr int WARPS = THREADS / WARP, TILE_QUADS = (MOST_MATCHED + TILE_TOKENS + MATCH_WORDS) / 4;

// With the tokens that a match may reach back to, and those that may follow it. None matches before the text's start.
INLINE void fetch_tile(int4* tile, const int* history, int start, int end) {
    constexpr int ROUNDS = ceil_div(TILE_QUADS, THREADS);
    int4 quads[ROUNDS];
#pragma unroll
    for (int i = 0; i < ROUNDS; i++) {
        const int quad = i * THREADS + threadIdx.x, at = start - MOST_MATCHED + 4 * quad;
        quads[i] = quad < TILE_QUADS && at >= 0 && at < end ? __ldcv((const int4*)(history + at)) : int4{-1, -1, -1, -1};
    }
#pragma unroll
    for (int i = 0; i < ROUNDS; i++)
        if (const int quad = i * THREADS + threadIdx.x; quad < TILE_QUADS) tile[quad] = quads[i];
}

// Of this warp's share of so many places where a match may end, the best as length * TILE_TOKENS + place. Lane n has
// the token n before the text's last. Each lane tries a place on two tokens, and the whole warp measures those that pass.
INLINE int search(const int* text, int places, int own) {
    const int lane = threadIdx.x % WARP, last = __shfl_sync(ALL_LANES, own, 0), before = __shfl_sync(ALL_LANES, own, 1);
    int best = 0;
    for (int first = (ceil_div(places, WARP) - 1 - int(threadIdx.x / WARP)) * WARP; first >= 0; first -= THREADS) {
        const int tried = first + lane;
        unsigned passed = __ballot_sync(ALL_LANES, (tried < places) & (text[tried] == last) & (text[tried - 1] == before));
        while (passed) {
            const int latest = WARP - 1 - __clz(passed), place = first + latest;
            const unsigned unlike = __ballot_sync(ALL_LANES, text[place - lane] != own);
            if (!unlike) return MOST_MATCHED * TILE_TOKENS + place;
            best = max(best, (__ffs(unlike) - 1) * TILE_TOKENS + place);
            passed ^= 1u << latest;
        }
    }
    return best;
}

INLINE void match(const Arguments& a) {
    __shared__ int4 tile[TILE_QUADS];
    __shared__ int ending[MOST_MATCHED + MATCH_WORDS], of_warps[WARPS];
    const int t = threadIdx.x, lane = t % WARP, block = blockIdx.x;
    const Segment segment = segment_of(a, blockIdx.y);
    const int end = segment.position + segment.rows, tiles = ceil_div(end, TILE_TOKENS), blocks = min(tiles, SEARCH_BLOCKS);
    if (block >= blocks || segment.first_row != blockIdx.y) return;

    const int *history = a.histories + segment.sequence * a.history_tokens, *text = (const int*)tile + MOST_MATCHED;
    const int stop = (block + 1) * tiles / blocks * TILE_TOKENS, at = segment.position - MOST_MATCHED + t;
    int start = block * tiles / blocks * TILE_TOKENS;
    const int recent = t < MOST_MATCHED + segment.rows && at >= 0 ? __ldcv(history + at) : 0;
    fetch_tile(tile, history, start, end);
    if (t < MOST_MATCHED + MATCH_WORDS) ending[t] = recent;
    __syncthreads();
    wait_for_previous_kernel();

    const Accepted accepted = accepted_of(a.batch, segment);
    const int length = segment.position + accepted.rows;  // without the chosen token
    const int own = lane ? ending[MOST_MATCHED + accepted.rows - lane] : accepted.token;
    int matched = LEAST_MATCHED, word = 0;
    while (true) {
        if (const int found = search(text, min(length - start, TILE_TOKENS), own); lane == 0) of_warps[t / WARP] = found;
        __syncthreads();
        if (const int best = lanes_max<WARP>(of_warps[lane % WARPS]); best / TILE_TOKENS >= matched) {
            const int source = best % TILE_TOKENS + 1, period = length + 1 - start - source, step = max(t - 1, 0) % period;
            matched = best / TILE_TOKENS;
            if (t < MATCH_WORDS) word = t == 0 ? matched : step == period - 1 ? accepted.token : text[source + step];
        }
        if ((start += TILE_TOKENS) == stop) break;
        __syncthreads();
        fetch_tile(tile, history, start, end);
        __syncthreads();
    }
    if (t < MATCH_WORDS) a.matches[(blockIdx.y * SEARCH_BLOCKS + block) * MATCH_WORDS + t] = word;
}
