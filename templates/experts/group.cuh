// Sorts a prompt's pairs by expert, cuts them into tiles, and queues the experts that must be streamed.
// Slots and scores stay as they are, so a prompt does not flush what decoding has cached. The order among
// experts and pairs varies from run to run, and no result depends on it.

constexpr int GROUP_THREADS = 1024, TURN_SHIFT = 20;

// Calls visit(pair, expert) for each pair that has a valid id. Several ids are in flight at once.
template <class Visit> INLINE void for_each_pair(const Call& call, Visit visit) {
    constexpr int LOADS = 8;
    const int pairs = call.tokens * TOP_K;
#pragma unroll 1
    for (int first = threadIdx.x; first < pairs; first += LOADS * GROUP_THREADS) {
        int ids[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const unsigned pair = min(first + i * GROUP_THREADS, pairs - 1);
            ids[i] = call.expert(pair / TOP_K, pair % TOP_K);
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++)
            if (ids[i] >= 0 && first + i * GROUP_THREADS < pairs) visit(first + i * GROUP_THREADS, ids[i]);
    }
}

KERNEL(GROUP_THREADS) group(Call call) {
    __shared__ int places[EXPERTS];  // each expert's number of pairs, and later where its next pair goes
    __shared__ unsigned placed, resident_tiles, stream;  // the last counts turns above TURN_SHIFT, and tiles below
    const Prompt& prompt = call.prompt;
    for (int e = threadIdx.x; e < EXPERTS; e += GROUP_THREADS) places[e] = 0;
    if (threadIdx.x == 0) placed = resident_tiles = stream = 0;
    __syncthreads();
    wait_for_previous_kernel();
    let_next_kernel_start();

    for_each_pair(call, [&](int, int e) { atomicAdd(&places[e], 1); });
    __syncthreads();
    for (int e = threadIdx.x; e < EXPERTS; e += GROUP_THREADS) {
        Expert expert = load_expert(call.experts + e);
        const int pairs = expert.turn == ELSEWHERE ? 0 : places[e];
        if (!pairs) {
            places[e] = call.tokens * TOP_K;  // far enough that none of its pairs is placed
            continue;
        }
        const bool missed = !expert.where.slot, only_cpu = expert.only_cpu();
        expert.pairs += pairs, expert.missed_pairs += missed * pairs, expert.cpu_pairs += only_cpu * pairs;
        expert.fetches += missed && !only_cpu;
        store_quarter<3>(call.experts + e, expert);
        const int first = places[e] = only_cpu ? call.tokens * TOP_K : atomicAdd(&placed, pairs);
        if (only_cpu) continue;

        // Tiles of nearly one size, in the steps in which the kernels skip work.
        const int size = min(ceil_div(ceil_div(pairs, ceil_div(pairs, prompt.tile_pairs)), 16) * 16, prompt.tile_pairs);
        const int count = ceil_div(pairs, size);
        Tile* tiles;
        if (missed) {
            const unsigned before = atomicAdd(&stream, (1 << TURN_SHIFT) + count), turn = before >> TURN_SHIFT;
            tiles = prompt.tiles_end - (prompt.tile_counts[2 + turn] = before % (1 << TURN_SHIFT) + count);
            expert.where.slot = call.first_spare + turn % call.spares * call.spare_bytes;
            call.jobs->list[turn] = expert.where;
        } else {
            tiles = prompt.tiles + atomicAdd(&resident_tiles, count);
        }
#pragma unroll 1
        for (int i = 0; i < count; i++) tiles[i] = {expert.where.slot, first + i * size, short(min(size, pairs - i * size)), short(e)};
    }
    __syncthreads();

    const int turns = stream >> TURN_SHIFT;
    if (threadIdx.x == 0) prompt.tile_counts[0] = resident_tiles, prompt.tile_counts[1] = 0, call.jobs->counts = {turns};
    for (int turn = turns + threadIdx.x; turn < EXPERTS; turn += GROUP_THREADS) prompt.tile_counts[2 + turn] = stream % (1 << TURN_SHIFT);
    for_each_pair(call, [&](int pair, int e) {
        if (const int place = atomicAdd(&places[e], 1); place < call.tokens * TOP_K) prompt.order[place] = pair;
    });
}

// A round multiplies its lot of streamed experts and an equal share of the resident ones, which thus hide
// behind the link. Calls visit(tile) for this block's share of that.
template <class Visit> INLINE void for_each_tile(const Call& call, Visit visit) {
    const Prompt& prompt = call.prompt;
    const int all = __ldcg(prompt.tile_counts);
    const int first = all * call.round / prompt.rounds, resident = all * (call.round + 1) / prompt.rounds - first;
    const int streamed = __ldcg(prompt.tile_counts + 1 + call.round * prompt.lot);
    const int count = resident + __ldcg(prompt.tile_counts + 1 + min((call.round + 1) * prompt.lot, EXPERTS)) - streamed;
#pragma unroll 1
    for (int i = blockIdx.y; i < count; i += gridDim.y) {
        const uint4 bits = __ldcg((const uint4*)(i < resident ? prompt.tiles + first + i : prompt.tiles_end - 1 - streamed - (i - resident)));
        visit(Tile{(const char*)(size_t(bits.y) << 32 | bits.x), int(bits.z), short(bits.w), short(bits.w >> 16)});
    }
}
