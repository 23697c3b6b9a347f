// The KV cache. A page is float16 [KV_HEADS, keys and values, PAGE_TOKENS, CACHED_DIM], read in chunks of eight.

constexpr int GROUP = HEADS / KV_HEADS, HEAD_CHUNKS = CACHED_DIM / 8, SIDE_CHUNKS = PAGE_TOKENS * HEAD_CHUNKS;
constexpr float NO_PEAK = -1e30f;  // of no scores. It is finite, so that two can be subtracted

INLINE int page_of(const Arguments& a, int sequence, int position) { return __ldcg(a.pages + position / PAGE_TOKENS * MOST_SEQUENCES + sequence); }

// Its value lies SIDE_CHUNKS further on. Only a prompt with a sliding window has pages below zero.
INLINE uint4* key_in(const Arguments& a, int page, int kv_head, int position) {
    const bool passing = WINDOW_LENGTH && page < 0;
    return (passing ? a.passing : a.cache) + (size_t(passing ? ~page : page) * KV_HEADS + kv_head) * 2 * SIDE_CHUNKS + position % PAGE_TOKENS * HEAD_CHUNKS;
}

INLINE int oldest_seen_from(int position) { return WINDOW_LENGTH ? max(position + 1 - WINDOW_LENGTH, 0) : 0; }

INLINE Row row_of(const Arguments& a, int row) {
    const Row* from = a.batch->rows + row;
    return {0, __ldcg(&from->position), __ldcg(&from->sequence)};
}
