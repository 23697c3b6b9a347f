// Attention for a few rows. The grid is (rows, blocks of eight heads, SLICES), so slices that have no
// tokens come last, and rows of one sequence read its cache at the same time. A warp takes a *tile* of 16 tokens at
// a time, straight from the cache into the tensor cores' operands, and keeps a softmax of its own. A block merges
// those, and leaves its slice for `merge`.
//
// It also makes the query, and appends the row's key and value. The step's rows of a sequence, at most MOST_FRESH, are
// *fresh*: they are not in the cache yet, so each block that sees them makes them for itself.

constexpr int WARPS = THREADS / WARP, BLOCK_HEADS = 8, HEAD_BLOCKS = ceil_div(GROUP, BLOCK_HEADS);
static_assert(PASS_TOKENS == WARPS * TILE_TOKENS && PASS_TOKENS % PAGE_TOKENS == 0, "a pass is a tile for each warp, and whole pages");

// Head g's, for the lane's value tokens.
INLINE void score(const Tile& tile, const uint4* query, float (&scores)[4]) {
    float d[2][2][4] = {};
#pragma unroll
    for (int c = 0; c < HEAD_CHUNKS / 4; c++) {
        const uint4 q = query[Tile::key_chunk(c)];
        const unsigned low[4] = {q.x, 0, q.y, 0}, high[4] = {q.z, 0, q.w, 0};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint4 key = tile.key(i, c);
            add_products(d[i][0], low, key.x, key.y), add_products(d[i][1], high, key.z, key.w);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) scores[i] = d[i / 2][0][i % 2] + d[i / 2][1][i % 2];
}

// Eight heads fill half of the product's rows, so the halves sum the two numbers of a word. sums[c][j][2h + n]
// is then number 64c + 16t + 8n + 2j + h of head g.
INLINE void add_values(const Tile& tile, const float (&weights)[4], float (&sums)[HEAD_CHUNKS / 8][4][4]) {
    const unsigned first = pack_halves(weights[0], weights[1]), second = pack_halves(weights[2], weights[3]);
    const unsigned upper[4] = {first, 0, second, 0}, lower[4] = {0, first, 0, second};
#pragma unroll
    for (int c = 0; c < HEAD_CHUNKS / 8; c++) {
        const uint4 values[4] = {tile.value(0, c), tile.value(1, c), tile.value(2, c), tile.value(3, c)};
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const auto word = [&](int i) { return j == 0 ? values[i].x : j == 1 ? values[i].y : j == 2 ? values[i].z : values[i].w; };
            add_products(sums[c][j], upper, permute(word(0), word(1), 0x5410), permute(word(2), word(3), 0x5410));
            add_products(sums[c][j], lower, permute(word(0), word(1), 0x7632), permute(word(2), word(3), 0x7632));
        }
    }
}

struct Attending {
    uint4 queries[BLOCK_HEADS][HEAD_CHUNKS + Tile::QUERY_PADDING];  // padded, to spread the banks
    FreshToken fresh[MOST_FRESH];
    Partial partials[WARPS][BLOCK_HEADS];
};

// How many rows of the sequence the step has up to this one.
INLINE int fresh_rows(const Arguments& a, int sequence) {
    if (MOST_FRESH == 1) return 1;
    const int back = threadIdx.x % WARP, other = __ldcg(&a.batch->rows[max(int(blockIdx.x) - back, 0)].sequence);
    return __ffs(~__ballot_sync(ALL_LANES, back <= blockIdx.x && other == sequence)) - 1;
}

// Warps take the last `fresh` rows' keys and values in turn, from the row's own backwards. Those go to `in_cache` too, if it is given.
INLINE void make_heads(const Arguments& a, HeadMaker maker, int kv_head, int first_head, int heads, int fresh, uint4* in_cache, int position, Attending& shared) {
    constexpr int WARP_HEADS = ceil_div(BLOCK_HEADS, WARPS);
    const int warp = threadIdx.x / WARP, side = warp % 2;
    const auto load = [&](Head& head, int back) { head.load(back < fresh ? (side ? a.v : a.k) + (blockIdx.x - back) * KEY_STRIDE + kv_head * HEAD_DIM : nullptr); };
    Head queries[WARP_HEADS], own;
#pragma unroll
    for (int i = 0, h = warp; i < WARP_HEADS; i++, h += WARPS) queries[i].load(h < heads ? a.q + blockIdx.x * QUERY_STRIDE + (first_head + h) * HEAD_DIM : nullptr);
    load(own, warp / 2);
#pragma unroll
    for (int i = 0, h = warp; i < WARP_HEADS; i++, h += WARPS)
        if (WARPS <= BLOCK_HEADS || h < BLOCK_HEADS) store_query(maker, queries[i], shared.queries[h]);
#pragma unroll 1
    for (int back = warp / 2; back < MOST_FRESH && back < fresh; back += WARPS / 2) {
        if (MOST_FRESH > WARPS / 2 && back >= WARPS / 2) load(own, back);
        if (MOST_FRESH > 1 && back && !side) maker.turns = Turns(position - back);
        if (!side) maker.make_key(own);
        else maker.make_value(own);
        const CachedHead cached(own, !side);
        cached.store_alone(shared.fresh[back].sides[side]);
        if (in_cache && !back) cached.store_in_page(in_cache + side * SIDE_CHUNKS, position);
        if (MOST_FRESH <= WARPS / 2) break;
    }
}

INLINE void attend(const Arguments& a) {
    __shared__ Attending shared;
    const int t = threadIdx.x, warp = t / WARP, g = t % WARP / 4, slice = blockIdx.z;
    const int kv_head = blockIdx.y / HEAD_BLOCKS, skipped = blockIdx.y % HEAD_BLOCKS * BLOCK_HEADS;
    const int first_head = kv_head * GROUP + skipped, heads = min(BLOCK_HEADS, GROUP - skipped);

    // The kernel before this one has waited for the batch record, and for all earlier steps' entries.
    const Row row = row_of(a, blockIdx.x);
    const Span span(row.position);
    const int fresh = fresh_rows(a, row.sequence), end = span.end, cached_end = end - fresh, stride = span.slices * PASS_TOKENS;
    if (slice >= span.slices) return;

    int first = span.start + slice * PASS_TOKENS + warp * TILE_TOKENS;
    const int in_page = first % PAGE_TOKENS;  // of all the warp's tiles
    const auto page_at = [&](int position) { return position < end ? page_of(a, row.sequence, position) : 0; };
    const uint4* tokens[Tile::IN_FLIGHT];
#pragma unroll
    for (int i = 0, at = first; i < Tile::IN_FLIGHT; i++, at += stride) tokens[i] = key_in(a, page_at(at), kv_head, in_page);
    const int ahead = Tile::IN_FLIGHT * stride;
    Page next_pages[Tile::IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < Tile::IN_FLIGHT; i++) next_pages[i] = page_at(first + i * stride + ahead);
    Tile tiles[Tile::IN_FLIGHT];
#pragma unroll
    for (int i = 0, at = first; i < Tile::IN_FLIGHT; i++, at += stride)
        tiles[i].load_keys(tokens[i], in_page, cached_end - at), tiles[i].load_values(tokens[i], in_page, cached_end - at);
    const HeadMaker maker(a, row.position);
    const auto has = [&](int position) { return max(position - span.start, 0) / PASS_TOKENS % span.slices == slice; };
    const bool has_own = has(row.position), has_fresh = has_own || (MOST_FRESH > 1 && has(cached_end));
    uint4* in_cache = has_own && !skipped ? key_in(a, page_at(row.position), kv_head, row.position) : nullptr;
    wait_for_previous_kernel();
    let_next_kernel_start();
    make_heads(a, maker, kv_head, first_head, heads, has_fresh ? fresh : 0, in_cache, row.position, shared);
    __syncthreads();

    float sums[HEAD_CHUNKS / 8][4][4] = {}, peak = NO_PEAK, total = 0;
    const auto take = [&](Tile& tile, Page& next_page) {
        if (first + TILE_TOKENS > cached_end) tile.put(shared.fresh, row.position - first, fresh);
        float scores[4];
        score(tile, shared.queries[g], scores);
        const uint4* next_tokens = key_in(a, next_page, kv_head, in_page);
        tile.load_keys(next_tokens, in_page, cached_end - first - ahead);
        next_page = page_at(first + 2 * ahead);

#pragma unroll
        for (int i = 0; i < 4; i++)
            if (const int position = first + value_token(i); position < span.oldest || position >= end) scores[i] = minus_infinity();
        const float new_peak = fmaxf(peak, lanes_float_max<4>(fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]))));
        const float fading = fast_exp2(peak - new_peak);
        peak = new_peak, total *= fading;
#pragma unroll
        for (int i = 0; i < 4; i++) total += scores[i] = fast_exp2(scores[i] - peak);
#pragma unroll
        for (int i = 0; i < CACHED_DIM / 4; i++) sums[i / 16][i / 4 % 4][i % 4] *= fading;
        add_values(tile, scores, sums);
        tile.load_values(next_tokens, in_page, cached_end - first - ahead);
    };
#pragma unroll 1
    for (; first < end; first += stride) {
        take(tiles[0], next_pages[0]);
        // One beyond the end adds zeros. At a branch round it, the assembler would wait for the loads just begun.
        if constexpr (Tile::IN_FLIGHT == 2) first += stride, take(tiles[Tile::IN_FLIGHT - 1], next_pages[Tile::IN_FLIGHT - 1]);
    }

    Partial& own = shared.partials[warp][g];
    total = lanes_float_sum<4>(total);
    if (t % 4 == 0) own.peak_and_total = {peak, total, 0, 0};
#pragma unroll
    for (int i = 0; i < CACHED_DIM / 16; i++) {
        const int c = i / 4, n = i / 2 % 2, j = i % 2 * 2;
        own.sums[16 * c + t % 4 * 4 + i % 4] = {sums[c][j][n], sums[c][j][2 + n], sums[c][j + 1][n], sums[c][j + 1][2 + n]};
    }
    __syncthreads();

#pragma unroll
    for (int i = 0, item = t; i < ceil_div(BLOCK_HEADS * HEAD_QUADS, THREADS); i++, item += THREADS) {
        const int h = item / HEAD_QUADS, quad = item % HEAD_QUADS;
        if (h < heads) Merged::of<WARPS>(shared.partials[0] + h, BLOCK_HEADS, WARPS, quad).store(slices_of(a, blockIdx.x, first_head + h)[slice], quad);
    }
}
