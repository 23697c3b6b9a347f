// Divides a step's misses between the link and the CPU so that both end together, by what each has lately taken.
// A lone miss can keep both busy: it is *split*, and the CPU computes its gate and up while the link carries its down.

constexpr float COST_GAIN = 1.0f / 8, MOST_SURPRISE = 4, IDLE_DISCOUNT = 31.0f / 32;
constexpr unsigned TRIP_NS = 3000;     // about what the CPU's clock does not see of a request
constexpr float DOWN_PHASE_NS = 5000;  // its threads meet once more if they compute any down

// How many misses the link carries whole, and how many more are split. The CPU computes all of the rest.
struct Division {
    int whole, split;

    // In experts.
    INLINE float link_load(float down_part) const { return whole + split * down_part; }
    INLINE float cpu_load(float down_part, int misses) const { return misses - whole - split * down_part; }
};

// `most` is how many can have a slot. The first `admitted` become resident, so the link will carry all of each in the end.
// If it `may_defer` that, it does so only beyond its share, since the later copies would slow the next layer's.
INLINE Division fastest_division(Costs costs, float down_part, int misses, int admitted, bool may_defer, int most) {
    const float even_load = __fdividef(misses * costs.cpu_ns, costs.link_ns + costs.cpu_ns), splits_in_one = __fdividef(1, down_part);
    const int least_whole = may_defer ? min(admitted, int(even_load + 0.5f)) : admitted;
    Division best = {};
    float best_ns = 0;
#pragma unroll 1
    for (int whole = least_whole; whole <= most; whole++) {
        const int below = max(int((even_load - whole) * splits_in_one), 0);
#pragma unroll
        for (int more = 0; more < 2; more++) {
            const Division tried = {whole, min(below + more, most - whole)};
            const float cpu_ns = tried.cpu_load(down_part, misses) * costs.cpu_ns + (whole + tried.split < misses) * DOWN_PHASE_NS;
            const float ns = fmaxf(tried.link_load(down_part) * costs.link_ns, cpu_ns);
            if ((whole == least_whole && !more) || ns < best_ns) best = tried, best_ns = ns;
        }
        if (whole >= even_load) break;
    }
    return best;
}

INLINE void start_race(Race& race, Division link, float down_part, int misses) {
    race.link_load = link.link_load(down_part), race.cpu_load = link.cpu_load(down_part, misses);
    if (misses) race.start_ns = now_ns();
}

// One stall moves a cost only so far. A side that is left idle looks a little cheaper each time, until it is tried again.
INLINE float learnt(float cost_ns, float load, unsigned taken_ns) {
    const float seen_ns = load > 0 ? fminf(__fdividef(taken_ns, load), MOST_SURPRISE * cost_ns) : IDLE_DISCOUNT * cost_ns;
    return fmaxf(cost_ns + (seen_ns - cost_ns) * COST_GAIN, 1);
}

INLINE Costs learnt(Costs costs, const Race& race) {
    if (race.link_load + race.cpu_load == 0) return costs;
    return {learnt(costs.link_ns, race.link_load, race.link_end_ns - race.start_ns), learnt(costs.cpu_ns, race.cpu_load, race.cpu_us * 1000 + TRIP_NS)};
}
