// Samples from the scores without sorting them. A block has one output. A token's *gap* is its score's distance from
// the best, and each filter comes down to a limit on the gap, which a radix search finds. Only runs whose best token
// is within the limit are read. Weights are integers, so no sum depends on its order.

using Sum = unsigned long long;

constexpr int QUADS = ceil_div(VOCABULARY, WARP) * WARP / 4, RUNS = ceil_div(QUADS, WARP), WARPS = THREADS / WARP, BINS = 2048;
constexpr float WEIGHT_BITS = 40;  // of the best token, which leaves room for the sum over any vocabulary

struct Drawing {
    Sum sums[larger(BINS, RUNS)], of_warps[WARPS], total, rest;
    unsigned run_gaps[RUNS];  // gaps are kept as their floats' bits, which have the same order
    int found;
    bool is_last;  // the target is that sum's last unit, so all that made it up is needed
};

// The whole block calls each of its functions.
struct Sampler {
    Drawing& shared;
    const float4* scores;
    float peak, sharpness;

    INLINE unsigned gap_of(float score) const { return __float_as_uint(fabsf(peak - score)); }
    INLINE Sum weight_of(unsigned gap) const { return Sum(fast_exp2(fmaf(float_from_bits(gap), -sharpness, WEIGHT_BITS))); }

    INLINE void load_gaps(int run, unsigned (&gaps)[4]) const {
        const int quad = run * WARP + threadIdx.x % WARP;
        const float none = minus_infinity();
        const float4 four = quad < QUADS ? __ldcg(scores + quad) : float4{none, none, none, none};
        gaps[0] = gap_of(four.x), gaps[1] = gap_of(four.y), gaps[2] = gap_of(four.z), gaps[3] = gap_of(four.w);
    }

    // Calls visit(run, gaps) with whole warps. Each has a few runs in flight.
    template <class Visit> INLINE void for_runs(unsigned limit, Visit visit) const {
        constexpr int AT_ONCE = 4;
#pragma unroll 1
        for (int first = threadIdx.x / WARP; first < RUNS; first += THREADS) {
            const int own = first + threadIdx.x % WARP * WARPS;
            unsigned wanted = __ballot_sync(ALL_LANES, own < RUNS && shared.run_gaps[own] <= limit);
            while (wanted) {
                int runs[AT_ONCE];
                unsigned gaps[AT_ONCE][4];
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++, wanted &= wanted - 1) load_gaps(runs[i] = wanted ? first + (__ffs(wanted) - 1) * WARPS : RUNS, gaps[i]);
#pragma unroll
                for (int i = 0; i < AT_ONCE; i++)
                    if (runs[i] < RUNS) visit(runs[i], gaps[i]);
            }
        }
    }

    INLINE void clear(int count) const {
        for (int i = threadIdx.x; i < count; i += THREADS) shared.sums[i] = 0;
        __syncthreads();
    }

    // The first of COUNT sums at which the running sum exceeds target_of(their total), or -1. It leaves that total, and
    // the rest of the target from that sum's start.
    template <int COUNT, class TargetOf> INLINE int find(TargetOf target_of) const {
        constexpr int OWN = ceil_div(COUNT, THREADS);
        const int first = threadIdx.x * OWN, lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
        __syncthreads();
        Sum own = 0;
        for (int i = first; i < min(first + OWN, COUNT); i++) own += shared.sums[i];
        Sum before = sum_up_to_lane(own) - own;
        if (lane == WARP - 1) shared.of_warps[warp] = before + own;
        if (threadIdx.x == 0) shared.found = -1;
        __syncthreads();
        const Sum of_warps = sum_up_to_lane(lane < WARPS ? shared.of_warps[lane] : 0);
        const Sum total = __shfl_sync(ALL_LANES, of_warps, WARP - 1), target = target_of(total);
        before += __shfl_sync(ALL_LANES, of_warps, warp) - shared.of_warps[warp];
        for (int i = first; i < min(first + OWN, COUNT); before += shared.sums[i++])
            if (before <= target && target < before + shared.sums[i]) shared.found = i, shared.rest = target - before, shared.is_last = target + 1 == before + shared.sums[i];
        if (threadIdx.x == 0) shared.total = total;
        __syncthreads();
        return shared.found;
    }

    // The least gap up to which the amounts exceed `target`, or else `limit`. for_gaps(limit, add) offers the gaps
    // and their amounts.
    template <class ForGaps> INLINE unsigned search(unsigned limit, Sum target, ForGaps for_gaps) const {
        unsigned low = 0;
#pragma unroll 1
        for (int shift = 20; shift >= 0; shift -= 10) {
            clear(BINS);
            for_gaps(limit, [&](unsigned gap, Sum amount) {
                if (gap < low || gap > limit) return;
                unsigned* words = (unsigned*)(shared.sums + (gap - low >> shift));  // shared memory adds 32 bits at a time
                const unsigned upper = unsigned(amount >> 32) + (atomicAdd(words, unsigned(amount)) > ~unsigned(amount));
                if (upper) atomicAdd(words + 1, upper);
            });
            const int bin = find<BINS>([=](Sum) { return target; });
            if (bin < 0) break;
            low += bin << shift, limit = min(limit, low + (1u << shift) - 1), target = shared.rest;
            if (shared.is_last) break;
        }
        return limit;
    }

    template <class AmountOf> INLINE unsigned search_tokens(unsigned limit, Sum target, AmountOf amount_of) const {
        return search(limit, target, [&](unsigned within, auto add) {
            for_runs(within, [&](int, const unsigned (&gaps)[4]) {
#pragma unroll
                for (int i = 0; i < 4; i++) add(gaps[i], amount_of(gaps[i]));
            });
        });
    }

    INLINE Sum lane_weight(const unsigned (&gaps)[4], unsigned limit) const {
        Sum sum = 0;
#pragma unroll
        for (int i = 0; i < 4; i++) sum += gaps[i] <= limit ? weight_of(gaps[i]) : 0;
        return sum;
    }

    // The run in which the kept tokens' running weight passes `share` of their total.
    INLINE int find_run(unsigned limit, double share) const {
        clear(RUNS);
        for_runs(limit, [&](int run, const unsigned (&gaps)[4]) {
            const Sum sum = sum_up_to_lane(lane_weight(gaps, limit));
            if (threadIdx.x % WARP == WARP - 1) shared.sums[run] = sum;
        });
        return find<RUNS>([=](Sum total) { return min(Sum(share * total), total - 1); });
    }

    INLINE unsigned gap_at(float log2_ratio) const { return __float_as_uint(fminf(fabsf(log2_ratio) / sharpness, LARGEST)); }
};

INLINE void draw(const Arguments& a) {
    __shared__ Drawing shared;
    const int t = threadIdx.x;
    const unsigned* run_keys = a.run_keys + blockIdx.x * RUNS;
    wait_for_previous_kernel();
    let_next_kernel_start();

    const Draw draw = a.batch->draws[blockIdx.x];
    unsigned best = 0;
    for (int run = t; run < RUNS; run += THREADS) best = max(best, shared.run_gaps[run] = __ldcg(run_keys + run));
    if (best = lanes_max<WARP>(best); t % WARP == 0) shared.of_warps[t / WARP] = best;
    __syncthreads();
    const float peak = float_of(lanes_max<WARP>(unsigned(shared.of_warps[t % WARPS])));
    if (!(fabsf(peak) <= LARGEST)) {
        if (t == 0) a.chosen[blockIdx.x] = a.batch->chosen[blockIdx.x] = NO_TOKEN;
        return;
    }
    const Sampler sampler = {shared, (const float4*)a.scores + blockIdx.x * QUADS, peak, fminf(LOG2_E / draw.temperature, LARGEST)};
    for (int run = t; run < RUNS; run += THREADS) shared.run_gaps[run] = sampler.gap_of(float_of(shared.run_gaps[run]));
    __syncthreads();

    // The filters only lower it, so at a temperature of 0 they have nothing to do.
    unsigned limit = draw.temperature ? sampler.gap_at(WEIGHT_BITS) : 0;
    if (limit && draw.top_k) {
        // The k-th best token is no further off than the k-th best run.
        limit = sampler.search(limit, draw.top_k - 1, [&](unsigned, auto add) {
            for (int run = t; run < RUNS; run += THREADS) add(shared.run_gaps[run], 1);
        });
        limit = sampler.search_tokens(limit, draw.top_k - 1, [](unsigned) { return Sum(1); });
    }
    if (limit && draw.top_p < 1) {
        sampler.find_run(limit, 0);
        const Sum target = Sum(draw.top_p * shared.total);
        // Lighter tokens than this could not make up what is left out, were they all the vocabulary.
        limit = min(limit, sampler.gap_at(fminf(log2f(float((1 - draw.top_p) / VOCABULARY)), 0)));
        limit = sampler.search_tokens(limit, target, [&](unsigned gap) { return sampler.weight_of(gap); });
    }
    if (draw.min_p) limit = min(limit, sampler.gap_at(log2f(draw.min_p)));

    const int run = sampler.find_run(limit, draw.temperature ? draw.uniform : 0);
    if (t >= WARP) return;
    unsigned gaps[4];
    sampler.load_gaps(run, gaps);
    const Sum own = sampler.lane_weight(gaps, limit);
    Sum before = sum_up_to_lane(own) - own;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const Sum after = before + (gaps[i] <= limit ? sampler.weight_of(gaps[i]) : 0);
        if (before <= shared.rest && shared.rest < after) a.chosen[blockIdx.x] = a.batch->chosen[blockIdx.x] = 4 * (run * WARP + t) + i;
        before = after;
    }
}
