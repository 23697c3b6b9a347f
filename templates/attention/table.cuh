// The page table, and a head as pages hold it: CACHED_DIM float16, read in chunks of eight.

constexpr int HEAD_CHUNKS = CACHED_DIM / 8;

INLINE int page_of(const Arguments& a, int sequence, int position) { return __ldcg(a.pages + position / PAGE_TOKENS * MOST_SEQUENCES + sequence); }
