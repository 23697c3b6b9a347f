// Attention for a few rows. The grid is (SLICES, blocks of eight heads, rows). A warp takes a *tile* of 16 tokens at
// a time, straight from the cache into the tensor cores' operands, and keeps a softmax of its own. A block merges
// those, and leaves its slice for `merge`.
//
// With APPENDS there is one row, and the kernel does `append`'s work too.

constexpr int WARPS = THREADS / WARP, BLOCK_HEADS = 8, HEAD_BLOCKS = ceil_div(GROUP, BLOCK_HEADS);
static_assert(PASS_TOKENS == WARPS * TILE_TOKENS, "a pass is a tile for each warp");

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
    uint4 newest[2][HEAD_CHUNKS];
    Partial partials[WARPS][BLOCK_HEADS];
};

// Warp 0 makes the key and warp 1 the value, where the block has a use for them.
INLINE void make_heads(const Arguments& a, const HeadMaker& maker, int kv_head, int first_head, int heads, uint4* in_cache, int position, Attending& shared) {
    constexpr int WARP_HEADS = BLOCK_HEADS / WARPS;
    const int warp = threadIdx.x / WARP;
    Head queries[WARP_HEADS], own;
#pragma unroll
    for (int i = 0, h = warp; i < WARP_HEADS; i++, h += WARPS) queries[i].load(h < heads ? a.q + (first_head + h) * HEAD_DIM : nullptr);
    own.load(in_cache && warp < 2 ? (warp ? a.v : a.k) + kv_head * HEAD_DIM : nullptr);
#pragma unroll
    for (int i = 0; i < WARP_HEADS; i++) store_query(maker, queries[i], shared.queries[warp + i * WARPS]);
    if (!in_cache || warp >= 2) return;
    if (warp == 0) maker.make_key(own);
    const CachedHead cached(own, warp == 0);
    cached.store_alone(shared.newest[warp]);
    if (first_head % GROUP == 0) cached.store_in_page(in_cache + warp * SIDE_CHUNKS, position);
}

INLINE void attend(const Arguments& a) {
    __shared__ Attending shared;
    const int t = threadIdx.x, warp = t / WARP, g = t % WARP / 4;
    const int kv_head = blockIdx.y / HEAD_BLOCKS, skipped = blockIdx.y % HEAD_BLOCKS * BLOCK_HEADS;
    const int first_head = kv_head * GROUP + skipped, heads = min(BLOCK_HEADS, GROUP - skipped);

    // The kernel before this one has waited for the batch record, and for all earlier steps' entries.
    const Row row = row_of(a, blockIdx.z);
    const Span span(row.position);
    const int end = span.end, cached_end = end - APPENDS, stride = span.slices * PASS_TOKENS;
    if (blockIdx.x >= span.slices) return;

    int first = span.start + blockIdx.x * PASS_TOKENS + warp * TILE_TOKENS;
    const auto page_at = [&](int position) { return position < end ? page_of(a, row.sequence, position) : 0; };
    const uint4* tokens[Tile::IN_FLIGHT];
#pragma unroll
    for (int i = 0, at = first; i < Tile::IN_FLIGHT; i++, at += stride) tokens[i] = key_in(a, page_at(at), kv_head, at);
    const int ahead = Tile::IN_FLIGHT * stride;
    Page next_pages[Tile::IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < Tile::IN_FLIGHT; i++) next_pages[i] = page_at(first + i * stride + ahead);
    Tile tiles[Tile::IN_FLIGHT];
    const auto load_tiles = [&] {
#pragma unroll
        for (int i = 0, at = first; i < Tile::IN_FLIGHT; i++, at += stride)
            tiles[i].load_keys(tokens[i], at, cached_end - at), tiles[i].load_values(tokens[i], at, cached_end - at);
    };
    if constexpr (APPENDS) {
        load_tiles();
        const HeadMaker maker(a, row.position);
        const bool has_newest = (span.passes - 1) % span.slices == blockIdx.x;
        uint4* in_cache = has_newest ? key_in(a, page_at(row.position), kv_head, row.position) : nullptr;
        wait_for_previous_kernel();
        let_next_kernel_start();
        make_heads(a, maker, kv_head, first_head, heads, in_cache, row.position, shared);
    } else {
        wait_for_previous_kernel();
        let_next_kernel_start();
        load_tiles();
        const uint4* queries = a.queries + (blockIdx.z * HEADS + first_head) * HEAD_CHUNKS;
        for (int i = t; i < BLOCK_HEADS * HEAD_CHUNKS; i += THREADS)
            shared.queries[i / HEAD_CHUNKS][i % HEAD_CHUNKS] = i < heads * HEAD_CHUNKS ? __ldcg(queries + i) : uint4{};
    }
    __syncthreads();

    float sums[HEAD_CHUNKS / 8][4][4] = {}, peak = NO_PEAK, total = 0;
    const auto take = [&](Tile& tile, Page& next_page) {
        if (APPENDS && first + TILE_TOKENS >= end) tile.put(row.position - first, shared.newest[0], shared.newest[1]);
        float scores[4];
        score(tile, shared.queries[g], scores);
        const uint4* next_tokens = key_in(a, next_page, kv_head, first + ahead);
        tile.load_keys(next_tokens, first + ahead, cached_end - first - ahead);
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
        tile.load_values(next_tokens, first + ahead, cached_end - first - ahead);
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
        if (h < heads) Merged::of<WARPS>(shared.partials[0] + h, BLOCK_HEADS, WARPS, quad).store(slices_of(a, blockIdx.z, first_head + h)[blockIdx.x], quad);
    }
}
