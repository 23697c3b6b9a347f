// The KV cache. A layer's part of a page is [KV_HEADS, keys and values, PAGE_TOKENS] heads. In a quantised type a head
// there is only its codes, and the scales of all PAGE_TOKENS follow them. Latent attention has no values there.

constexpr int STORED_CHUNKS = HEAD_CHUNKS * KV_BITS / 16, HEAD_SCALES = KV_BITS < 16 ? CACHED_DIM / 32 : 0;
constexpr int GROUP = HEADS / KV_HEADS, SIDE_CHUNKS = PAGE_TOKENS * STORED_CHUNKS + PAGE_TOKENS * HEAD_SCALES / 8;
constexpr int QUERY_STRIDE = ceil_div(HEADS * HEAD_DIM, WARP) * WARP, KEY_STRIDE = ceil_div(KV_HEADS * HEAD_DIM, WARP) * WARP;  // of projected rows
constexpr float NO_PEAK = -1e30f;  // of no scores. It is finite, so that two can be subtracted

// Its value lies SIDE_CHUNKS further on. Only a prompt with a sliding window has pages below zero.
INLINE uint4* key_in(const Arguments& a, Page page, int kv_head, int position) {
    uint4* part = SLIDING_WINDOW && page < 0 ? a.passing + ~page * (KV_HEADS * (LATENT ? 1 : 2) * SIDE_CHUNKS) : own_part(a, page);
    return part + (kv_head * 2 * SIDE_CHUNKS + position % PAGE_TOKENS * STORED_CHUNKS);
}

// A block's summary lies in the page of full attention in which the block ends. They are laid out as tokens' keys are.
constexpr int PAGE_SUMMARIES = ceil_div(PAGE_TOKENS, BLOCK_TOKENS);

INLINE uint4* summary_of(const Arguments& a, int sequence, int block) {
    const Page page = __ldcg(a.full_pages + ((block + 1) * BLOCK_TOKENS - 1) / PAGE_TOKENS * MOST_SEQUENCES + sequence);
    return (uint4*)__cvta_global_to_generic(page + a.summaries_offset) + block % PAGE_SUMMARIES * STORED_CHUNKS;
}

// From a head's codes to its scales, in float16, where it is the n-th of runs of so many.
INLINE int to_scales_of(int n, int heads = PAGE_TOKENS) { return (heads - n % heads) * STORED_CHUNKS * 8 + n % heads * HEAD_SCALES; }

// With SUMMARIES, a row counts from 0 through its sliding window and then its summaries, so none is too old.
constexpr int MOST_AGE = SUMMARIES ? 0 : SLIDING_WINDOW;

INLINE int oldest_seen_from(int position) { return MOST_AGE ? max(position + 1 - MOST_AGE, 0) : 0; }

// Where blocks are chosen, it counts as if those and the tokens after them followed one another.
INLINE int end_seen_from(int position) {
    const int whole = (position + 1) / BLOCK_TOKENS;
    if (SUMMARIES) return min(position + 1, SLIDING_WINDOW) + (CHOSEN ? min(whole, CHOSEN) : whole);
    return CHOSEN ? min(position + 1, CHOSEN * BLOCK_TOKENS + (position + 1) % BLOCK_TOKENS) : position + 1;
}
