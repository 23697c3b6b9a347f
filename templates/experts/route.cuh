// Route: one step of the policy in formats/plans/eviction.py. It gives each pair the address of its expert's slot, and
// asks `fill` and the CPU for those that are missing. In a static plan no resident is pinned, so none is evicted.
// When more misses need a spare slot than there are spares, the call goes in rounds: round 0 decides
// everything, and round r only serves the r-th lot of that queue.
//
// Block 0 routes. On a peer whose message lies in host memory, further blocks fetch x from it meanwhile.

constexpr int ALWAYS = 1 << 19, WHOLE_SHARE = 1 << 16, ID_BITS = 11, ADMISSION_MARGIN = ALWAYS / 8;
constexpr int THREAD_EXPERTS = ceil_div(EXPERTS, HELPER_THREADS), MOST_MISSES = MOST_ROWS * TOP_K;

// What the block shares. A key is an expert's score above its id, so no two are equal.
struct Routing {
    enum Fate : unsigned char { UNSERVED, HIT, FETCHED, SPLIT, COMPUTED };  // the last two by the CPU
    char* slot[EXPERTS];
    unsigned pairs[EXPERTS], used_rows[EXPERTS];
    Fate fate[EXPERTS];

    // The keys of the misses that can be fetched, as they were found and from the highest down.
    unsigned found[MOST_MISSES], ranked[MOST_MISSES];
    unsigned victims[MOST_MISSES];  // their keys, inverted, from the lowest up
    char* vacated[MOST_MISSES];
    unsigned misses, unpinned_misses, taken_back;
};

// What a thread knows about one of its experts.
struct Own : Expert {
    unsigned key;
    int rank;   // among the misses that can be fetched, or -1
    bool idle;  // it may be evicted
};

INLINE Expert load_expert(const Expert* from) {
    Expert expert;
#pragma unroll
    for (int i = 0; i < sizeof(Expert) / 16; i++) ((uint4*)&expert)[i] = __ldcg((const uint4*)from + i);
    return expert;
}

// The layer waits for these stores, so only what has changed is written: the slot, the rates or the counts.
template <int QUARTER> INLINE void store_quarter(Expert* to, const Expert& expert) {
    ((uint4*)to)[QUARTER] = ((const uint4*)&expert)[QUARTER];
}

// Moves the rates on by one token for each of these rows.
INLINE void train(Expert& expert, unsigned rows) {
#pragma unroll 1
    for (; rows; rows &= rows - 1) {
        const int target = expert.used_rows & rows & -rows ? ALWAYS : 0;
        expert.fast += (target - expert.fast) >> 3;
        expert.slow += (target - expert.slow) >> 7;
    }
}

INLINE void rank_misses(Routing& all, Own (&own)[THREAD_EXPERTS], int misses) {
#pragma unroll
    for (Own& expert : own) {
        if (expert.rank < 0) continue;
#pragma unroll 4
        for (int n = 0; n < misses; n++) expert.rank += all.found[n] > expert.key;
        all.ranked[expert.rank] = expert.key;
    }
}

// Takes the slots of the lowest idle residents, for up to `wanted` misses. It gives their number.
INLINE int evict(const Call& call, Routing& all, Own (&own)[THREAD_EXPERTS], int wanted) {
    int swaps = 0;
#pragma unroll 1
    for (; swaps < wanted; swaps++) {
        unsigned inverted = 0;
#pragma unroll
        for (const Own& expert : own) inverted = max(inverted, expert.idle ? ~expert.key : 0);
        inverted = lanes_max<WARP>(inverted);
        if (threadIdx.x % WARP == 0) atomicMax(&all.victims[swaps], inverted);
        __syncthreads();
        const unsigned victim = ~all.victims[swaps];
        if (victim == ~0u || (call.cpu.balances && all.ranked[swaps] <= victim + (ADMISSION_MARGIN << ID_BITS))) break;
#pragma unroll
        for (Own& expert : own)
            if (expert.idle && expert.key == victim) all.vacated[swaps] = expert.where.slot, expert.where.slot = nullptr, expert.idle = false;
    }
    __syncthreads();
    return swaps;
}

// The first `swaps` of the misses, by rank, become resident. The link's share is counted from the same end.
struct Deal {
    int swaps;
    Division link;

    INLINE int carried() const { return link.whole + link.split; }

    // What is still to be copied of those that become resident: all of some, and then gate and up of the split ones.
    INLINE int later_whole() const { return max(swaps - carried(), 0); }
    INLINE int later_split() const { return max(min(swaps, carried()) - link.whole, 0); }
    INLINE int later_place(int rank) const { return rank < carried() ? later_whole() + rank - link.whole : rank - carried(); }
};

INLINE Deal deal_out(const Call& call, Routing& all, Own (&own)[THREAD_EXPERTS], int credit, Costs costs) {
    const int misses = all.misses;
    rank_misses(all, own, misses);
    Deal deal;
    if (call.cpu.balances) {
        credit = min(credit + (WHOLE_SHARE - call.cpu.share) * misses, MOST_ADMITTED * WHOLE_SHARE);
        deal.swaps = evict(call, all, own, min(misses, credit / WHOLE_SHARE));
        credit -= deal.swaps * WHOLE_SHARE;
        const int most = min(misses, deal.swaps + call.spares);
        deal.link = fastest_division(costs, call.cpu.down_part, misses + all.unpinned_misses, deal.swaps, call.copies_later, most);
    } else {
        credit += call.cpu.share * misses;
        deal.link = {misses - credit / WHOLE_SHARE, 0};
        deal.swaps = evict(call, all, own, deal.link.whole);
        credit %= WHOLE_SHARE;
    }
    if (threadIdx.x == 0) call.cache->credit = credit;
    return deal;
}

INLINE void note_deal(const Call& call, const Routing& all, const Deal& deal, Costs costs) {
    Cache& cache = *call.cache;
    call.jobs->counts = {min(deal.link.whole, deal.swaps + call.spares), short(deal.link.split), 0};
    cache.rows = call.tokens;
    if (all.taken_back) *call.taken_back = 0;
    if (!call.cpu.balances) return;
    cache.later.counts = {deal.later_whole(), 0, short(deal.later_split())};
    if (const int downs = deal.link.split - deal.later_split()) atomicAdd(&cache.downs, downs);
    cache.costs = costs;
    start_race(cache.race, deal.link, call.cpu.down_part, all.misses + all.unpinned_misses);
}

// Round 0. Each thread keeps some experts in `own`, and writes them back changed.
INLINE void step(const Call& call, Routing& all, Own (&own)[THREAD_EXPERTS], int credit, Costs costs, const Request& request) {
    bool any_missed = false;
    const char* slots_before[THREAD_EXPERTS];
#pragma unroll
    for (int i = 0, e = threadIdx.x; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        Own& expert = own[i];
        slots_before[i] = expert.where.slot, expert.rank = -1, expert.idle = false;
        if (expert.turn == ELSEWHERE) continue;
        expert.used_rows = all.used_rows[e];
        Expert trained = expert;  // its own rates wait until it is known which rows are kept
        train(trained, (1 << call.tokens) - 1);
        expert.key = unsigned(trained.fast + 2 * trained.slow + (expert.prior >> 3)) << ID_BITS | e;
        const bool pinned = expert.where.matrices[0], missed = expert.used_rows && !expert.where.slot;
        expert.idle = pinned && expert.where.slot && !expert.used_rows;
        if (missed && pinned) expert.rank = 0, all.found[atomicAdd(&all.misses, 1)] = expert.key;
        else if (missed) atomicAdd(&all.unpinned_misses, 1);
        any_missed |= missed;
    }
    if (__syncthreads_or(any_missed) && call.cpu.mailbox) request.write_x(call);  // it travels while the misses are dealt out
    const Deal deal = all.misses ? deal_out(call, all, own, credit, costs) : Deal{};
    if (threadIdx.x == 0) note_deal(call, all, deal, costs);

#pragma unroll
    for (int i = 0, e = threadIdx.x; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        Own& expert = own[i];
        if (expert.turn == ELSEWHERE) continue;
        const int rank = expert.rank, pairs = all.pairs[e];
        const bool missed = pairs && !slots_before[i], admitted = rank >= 0 && rank < deal.swaps;
        const bool carried = rank >= 0 && rank < deal.carried(), whole = carried && rank < deal.link.whole;
        if (admitted) expert.where.slot = all.vacated[rank];
        expert.turn = missed && !carried ? ON_CPU : carried && !admitted ? rank - deal.swaps : NO_TURN;
        expert.pairs += pairs, expert.missed_pairs += missed * pairs;
        expert.cpu_pairs += (missed && !whole) * pairs, expert.fetches += whole || admitted;
        if (expert.where.slot != slots_before[i]) store_quarter<1>(call.experts + e, expert);
        if (call.spares) store_quarter<2>(call.experts + e, expert);  // without spares nothing ever misses
        if (!pairs) continue;
        store_quarter<3>(call.experts + e, expert);

        if (expert.turn >= call.spares) continue;
        if (expert.turn >= 0) expert.where.slot = call.first_spare + expert.turn * call.spare_bytes;
        all.slot[e] = expert.where.slot;
        all.fate[e] = !missed ? all.HIT : whole ? all.FETCHED : carried ? all.SPLIT : all.COMPUTED;
        if (carried) call.jobs->list[rank] = expert.where;
        if (admitted && !whole) call.cache->later.list[deal.later_place(rank)] = expert.where;
    }
}

INLINE void serve_queue(const Call& call, Routing& all, Own (&own)[THREAD_EXPERTS]) {
    int jobs = 0;
#pragma unroll
    for (int i = 0, e = threadIdx.x; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        const int spare = own[i].turn - call.round * call.spares;
        const bool served = spare >= 0 && spare < call.spares;
        own[i].where.slot = call.first_spare + spare * call.spare_bytes;
        if (served) call.jobs->list[spare] = own[i].where, all.slot[e] = own[i].where.slot, all.fate[e] = all.FETCHED;
        if (own[i].turn == ON_CPU) all.fate[e] = all.COMPUTED;
        jobs += __syncthreads_count(served);
    }
    if (threadIdx.x == 0) call.jobs->counts = {jobs};
}

// Writes the pair's entry in each of the `Passes`, and gives what the CPU is to be asked for it.
INLINE int address_pair(const Call& call, const Routing& all, int pair, int id) {
    const auto fate = id < 0 ? all.UNSERVED : all.fate[id];
    const size_t slot = fate == all.UNSERVED ? NO_SLOT : fate == all.COMPUTED ? CPU_SLOT : size_t(all.slot[id]);
    const auto write = [&](size_t* table, size_t address) { table[pair] = address, ((int*)(table + call.tokens * TOP_K))[pair] = id; };
    write(call.passes.hits, fate == all.HIT ? slot : NO_SLOT);
    write(call.passes.gate_up, fate == all.HIT ? NO_SLOT : fate == all.SPLIT ? CPU_SLOT : slot);
    write(call.passes.down, fate == all.HIT && !call.passes.down_sums ? NO_SLOT : slot);
    return fate == all.COMPUTED ? id : fate == all.SPLIT ? id + GATE_UP_ONLY : -1;
}

// The 1 lets it have all the registers that it wants.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS, 1) route(Call call) {
    constexpr int THREAD_PAIRS = ceil_div(MOST_MISSES, HELPER_THREADS);
    __shared__ Routing all;
    const int t = threadIdx.x, pairs = call.tokens * TOP_K;
    let_next_kernel_start();
    if (call.is_empty()) return;
    if (blockIdx.x) {
        wait_for_previous_kernel();
        const size_t bytes = call.x.at(call.tokens, 0) - call.x.data;
        return copy_bytes(call.x.data, call.far_x, bytes, (blockIdx.x - 1) * HELPER_THREADS + t, (gridDim.x - 1) * HELPER_THREADS);
    }

    // Whatever wrote these last has ended: every layer has a later kernel that waits before it lets the next start.
    Own own[THREAD_EXPERTS];
#pragma unroll
    for (int i = 0, e = t; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        (Expert&)own[i] = load_expert(call.experts + min(e, EXPERTS - 1));
        if (e >= EXPERTS) own[i].turn = ELSEWHERE;
    }
    const int credit = call.round ? 0 : __ldcg(&call.cache->credit), earlier_rows = call.round ? 0 : __ldcg(&call.cache->rows);
    for (int e = t; e < EXPERTS; e += HELPER_THREADS) all.pairs[e] = all.used_rows[e] = 0, all.fate[e] = all.UNSERVED;
    for (int n = t; n < MOST_MISSES; n += HELPER_THREADS) all.victims[n] = 0;
    if (t == 0) {
        all.misses = all.unpinned_misses = 0;
        all.taken_back = call.round == 0 && max(earlier_rows, call.tokens) > 1 ? *call.taken_back : 0;  // a trip to the host
    }
    __syncthreads();
#pragma unroll
    for (Own& expert : own) train(expert, ((1 << earlier_rows) - 1) & ~(earlier_rows > 1 ? all.taken_back : 0));
    wait_for_previous_kernel();

    int ids[THREAD_PAIRS];
#pragma unroll
    for (int i = 0, pair = t; i < THREAD_PAIRS; i++, pair += HELPER_THREADS) ids[i] = pair < pairs ? call.expert(pair / TOP_K, pair % TOP_K) : -1;
    const Costs costs = call.cache->costs;
    const Race race = call.cache->race;
    const bool may_ask = call.cpu.mailbox && call.round == 0;
    const Request request(call, may_ask);
    if (call.round) {
        serve_queue(call, all, own);
    } else {
#pragma unroll
        for (int i = 0, pair = t; i < THREAD_PAIRS; i++, pair += HELPER_THREADS)
            if (ids[i] >= 0) atomicAdd(&all.pairs[ids[i]], 1), atomicOr(&all.used_rows[ids[i]], 1 << pair / TOP_K);
        __syncthreads();
        step(call, all, own, credit, learnt(costs, race), request);
    }
    __syncthreads();

    bool for_cpu = false;
#pragma unroll
    for (int i = 0, pair = t; i < THREAD_PAIRS; i++, pair += HELPER_THREADS)
        if (pair < pairs) ids[i] = address_pair(call, all, pair, ids[i]), for_cpu |= ids[i] >= 0;
    if (!may_ask || !__syncthreads_or(for_cpu)) return;
#pragma unroll
    for (int i = 0, pair = t; i < THREAD_PAIRS; i++, pair += HELPER_THREADS)
        if (pair < pairs) call.cpu.ids[pair] = ids[i];
    request.send(call);
}
