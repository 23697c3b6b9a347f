// The experts that a window uses on this card, and for each the list of its pairs, its *members*. Every block
// works this out for itself. They agree on the experts' order, and the order within a list does not matter.

constexpr int WINDOW = 8, WINDOW_PAIRS = WINDOW * TOP_K, NO_PAIR = -1;

struct Members {
    const char* slot[WINDOW_PAIRS];  // this and the next two by rank among the used experts
    int first[WINDOW_PAIRS];
    short expert[WINDOW_PAIRS];
    short next[WINDOW_PAIRS];  // by pair
    unsigned used[ceil_div(EXPERTS, WARP)];

    // The whole block calls it. It gives the number of experts.
    template <int THREADS> INLINE int find(const Call& call) {
        constexpr int LOADS = ceil_div(WINDOW_PAIRS, THREADS), WORDS = ceil_div(EXPERTS, WARP);
        const int pairs = call.tokens * TOP_K;
        size_t numbers[LOADS];
        int ids[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const unsigned pair = min(i * THREADS + threadIdx.x, pairs - 1);
            numbers[i] = call.slots.number(pair % TOP_K, pair / TOP_K), ids[i] = call.expert_in(numbers[i], pair);
        }
#pragma unroll
        for (int i = 0, at = threadIdx.x; i < ceil_div(larger(WINDOW_PAIRS, WORDS), THREADS); i++, at += THREADS) {
            if (at < WINDOW_PAIRS) first[at] = NO_PAIR;
            if (at < WORDS) used[at] = 0;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            if (i * THREADS + threadIdx.x >= pairs || numbers[i] >= call.slots.count) ids[i] = -1;
            if (ids[i] >= 0) atomicOr(&used[ids[i] / WARP], 1u << ids[i] % WARP);
        }
        __syncthreads();
#pragma unroll
        for (int i = 0, pair = threadIdx.x; i < LOADS; i++, pair += THREADS) {
            if (ids[i] < 0) continue;
            int rank = __popc(used[ids[i] / WARP] & ((1u << ids[i] % WARP) - 1));
#pragma unroll 16
            for (int word = 0; word < WORDS - 1; word++) rank += word < ids[i] / WARP ? __popc(used[word]) : 0;
            const int previous = next[pair] = atomicExch(&first[rank], pair);
            if (previous == NO_PAIR) slot[rank] = call.slots.address(numbers[i]), expert[rank] = ids[i];
        }
        int count = 0;
#pragma unroll 1
        for (int word = threadIdx.x % WARP; word < WORDS; word += WARP) count += __popc(used[word]);
        __syncthreads();
        return lanes_sum<WARP>(count);
    }

    // Calls visit(member, pair) for the first WINDOW from `pair` on.
    template <class Visit> INLINE void for_party(int pair, Visit visit) const {
#pragma unroll 1
        for (int member = 0; member < WINDOW && pair != NO_PAIR; member++, pair = next[pair]) visit(member, pair);
    }
};
