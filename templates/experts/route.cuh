// Route: one step of the policy in formats/eviction.py. It gives each pair the address of its expert's slot, and
// asks `fill` for those that are missing. In a static plan no resident is pinned, so none is evicted.
// When more misses need a spare slot than there are spares, the call goes in rounds: round 0 decides
// everything, and round r only serves the r-th lot of that queue.
//
// Block 0 routes. On a peer whose message lies in host memory, further blocks fetch x from it meanwhile.

constexpr int ALWAYS = 1 << 19, WHOLE_SHARE = 1 << 16, ID_BITS = 11;
constexpr int THREAD_EXPERTS = ceil_div(EXPERTS, HELPER_THREADS);

// What the block shares about each expert.
struct Routing {
    enum Role : unsigned char { OTHER, IDLE, MISSED };  // an idle expert may be evicted, a missed one fetched
    char* slot[EXPERTS];
    unsigned pairs[EXPERTS], used_rows[EXPERTS], key[EXPERTS];  // a key is the score above the id, so no two are equal
    short turn[EXPERTS], job[EXPERTS];
    Role role[EXPERTS];
    unsigned taken_back;

    // A whole warp calls these three.
    INLINE int count(Role wanted) const {
        int found = 0;
        for (int e = threadIdx.x; e < EXPERTS; e += WARP) found += role[e] == wanted;
        return lanes_sum<WARP>(found);
    }

    // The expert in that role with the lowest key from `floor` up. `floor` moves past it.
    INLINE int next(Role wanted, unsigned& floor) const {
        unsigned inverted = 0;
        for (int e = threadIdx.x; e < EXPERTS; e += WARP)
            if (role[e] == wanted && key[e] >= floor) inverted = max(inverted, ~key[e]);
        floor = ~lanes_max<WARP>(inverted) + 1;
        return (floor - 1) % (1 << ID_BITS);
    }

    // Deals the misses out to the CPU, the queue and the victims' slots, and gives the number of fill jobs.
    INLINE int deal(const Call& call, int credit) {
        const int misses = count(MISSED);
        credit += call.cpu.share * misses;
        const int for_cpu = credit / WHOLE_SHARE, swaps = min(misses - for_cpu, count(IDLE));
        const int queued = misses - for_cpu - swaps;
        if (call.cpu.mailbox && threadIdx.x == 0) call.cache->credit = credit % WHOLE_SHARE;

        unsigned miss_floor = 0, idle_floor = 0;
        for (int n = -for_cpu; n < queued + swaps; n++) {
            const int e = next(MISSED, miss_floor), victim = n < queued ? e : next(IDLE, idle_floor);
            if (threadIdx.x) continue;
            if (n < queued) turn[e] = n < 0 ? ON_CPU : n;
            else slot[e] = slot[victim], slot[victim] = nullptr;
            job[e] = n < 0 ? -1 : n < queued ? swaps + n : n - queued;
        }
        return swaps + min(queued, call.spares);
    }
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

// Round 0. Each thread keeps some experts in `own`, and writes them back changed.
INLINE void step(const Call& call, Routing& all, Expert (&own)[THREAD_EXPERTS], int credit) {
    bool any_missed = false;
#pragma unroll
    for (int i = 0, e = threadIdx.x; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        if (e >= EXPERTS) break;
        Expert& expert = own[i];
        const bool at_home = expert.turn != ELSEWHERE, used = at_home && all.pairs[e];
        const bool pinned = expert.where.matrices[0], missed = used && !expert.where.slot;
        expert.used_rows = all.used_rows[e];
        Expert trained = expert;  // its own rates wait until it is known which rows are kept
        train(trained, (1 << call.tokens) - 1);
        expert.pairs += used ? all.pairs[e] : 0;
        expert.missed_pairs += missed ? all.pairs[e] : 0;
        all.key[e] = unsigned(trained.fast + 2 * trained.slow + (expert.prior >> 3)) << ID_BITS | e;
        all.role[e] = !pinned ? all.OTHER : missed ? all.MISSED : expert.where.slot && !used ? all.IDLE : all.OTHER;
        all.turn[e] = !at_home ? ELSEWHERE : missed && !pinned ? ON_CPU : NO_TURN;
        any_missed |= missed && pinned;
    }
    int jobs = 0;
    if (__syncthreads_or(any_missed)) {
        if (threadIdx.x < WARP) jobs = all.deal(call, credit);
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        call.jobs->count = jobs, call.cache->rows = call.tokens;
        if (all.taken_back) *call.taken_back = 0;
    }

#pragma unroll
    for (int i = 0, e = threadIdx.x; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        if (e >= EXPERTS || own[i].turn == ELSEWHERE) continue;
        Expert& expert = own[i];
        const bool moved = expert.where.slot != all.slot[e];
        expert.where.slot = all.slot[e], expert.turn = all.turn[e];
        expert.cpu_pairs += expert.turn == ON_CPU ? all.pairs[e] : 0;
        expert.fetches += all.job[e] >= 0;
        if (moved) store_quarter<1>(call.experts + e, expert);
        if (call.spares) store_quarter<2>(call.experts + e, expert);  // without spares nothing ever misses
        if (all.pairs[e]) store_quarter<3>(call.experts + e, expert);
        if (all.job[e] < 0 || expert.turn >= call.spares) continue;
        if (expert.turn >= 0) expert.where.slot = call.first_spare + expert.turn * call.spare_bytes;
        call.jobs->list[all.job[e]] = expert.where;
    }
}

INLINE void serve_queue(const Call& call, Expert (&own)[THREAD_EXPERTS]) {
    int jobs = 0;
#pragma unroll
    for (int i = 0; i < THREAD_EXPERTS; i++) {
        const int spare = own[i].turn - call.round * call.spares;
        const bool served = spare >= 0 && spare < call.spares;
        own[i].where.slot = call.first_spare + spare * call.spare_bytes;
        if (served) call.jobs->list[spare] = own[i].where;
        jobs += __syncthreads_count(served);
    }
    if (threadIdx.x == 0) call.jobs->count = jobs;
}

// The 1 lets it have all the registers that it wants.
extern "C" __global__ void __launch_bounds__(HELPER_THREADS, 1) route(Call call) {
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
    Expert own[THREAD_EXPERTS];
#pragma unroll
    for (int i = 0, e = t; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) own[i] = load_expert(call.experts + min(e, EXPERTS - 1));
    const int credit = call.round ? 0 : __ldcg(&call.cache->credit), earlier_rows = call.round ? 0 : __ldcg(&call.cache->rows);
    for (int e = t; e < EXPERTS; e += HELPER_THREADS) all.pairs[e] = all.used_rows[e] = 0, all.job[e] = -1;
    // Single tokens are spared the trip to the host.
    if (t == 0) all.taken_back = call.round == 0 && max(earlier_rows, call.tokens) > 1 ? *call.taken_back : 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < THREAD_EXPERTS; i++) train(own[i], ((1 << earlier_rows) - 1) & ~(earlier_rows > 1 ? all.taken_back : 0));
    wait_for_previous_kernel();

    const int first_id = t < pairs ? call.expert(t / TOP_K, t % TOP_K) : -1;
    const auto id_of = [&](int pair) { return pair == t ? first_id : call.expert(pair / TOP_K, pair % TOP_K); };
#pragma unroll 1
    for (int pair = t; pair < pairs; pair += HELPER_THREADS)
        if (const int id = id_of(pair); id >= 0) atomicAdd(&all.pairs[id], 1), atomicOr(&all.used_rows[id], 1 << pair / TOP_K);
#pragma unroll
    for (int i = 0, e = t; i < THREAD_EXPERTS; i++, e += HELPER_THREADS) {
        if (e < EXPERTS) all.slot[e] = call.round ? nullptr : own[i].where.slot, all.turn[e] = own[i].turn;
        else own[i].turn = ELSEWHERE;
    }
    __syncthreads();
    if (call.round) serve_queue(call, own);
    else step(call, all, own, credit);

    size_t* addresses = (size_t*)call.slots.numbers.data;
    bool for_cpu = false;
#pragma unroll 1
    for (int pair = t; pair < pairs; pair += HELPER_THREADS) {
        const int id = id_of(pair), turn = id < 0 ? NO_TURN : all.turn[id], spare = turn - call.round * call.spares;
        const char* slot = turn >= 0 && spare >= 0 && spare < call.spares ? call.first_spare + spare * call.spare_bytes : id < 0 ? nullptr : all.slot[id];
        addresses[pair] = turn == ON_CPU ? CPU_SLOT : slot ? size_t(slot) : NO_SLOT;
        call.routed_ids()[pair] = id;
        for_cpu |= turn == ON_CPU;
    }
    if (call.cpu.mailbox && call.round == 0 && __syncthreads_or(for_cpu)) request_cpu(call, addresses);
}
