// One token's attention, in two kernels. The cache is cut into *slices*, by its length alone. `dense_attend` gives each
// head's softmax over each slice, and `dense_merge` weighs the slices against each other.

constexpr int HEAD_CHUNKS = WIDEST_HEAD / 8, BLOCK_HEADS = HELPER_THREADS / WARP;
static_assert(WIDEST_HEAD == 4 * WARP && SLICES % WARP == 0, "a lane has four numbers of a head");

struct Slice {
    float4 sums[WARP];  // of the values, each times exp(its score - peak)
    float peak, total;
};

struct Attention {
    const float* qkv;  // the heads' queries, then keys, then values
    const Carried* carried;
    const float *query_norm, *key_norm, *sinks;  // each may be null
    const float* frequencies;
    uint4 *keys, *values;  // [kv_heads, places, width]. A position's place is its remainder, which makes a sliding window
    Slice* slices;         // [heads, SLICES]
    float4* y;
    int heads, kv_heads, width, places;
    float scale, rotary_scale, epsilon;
    int bfloat;
};

// Both kernels read the position before they wait, as the projection before them has waited for it.
struct Span {
    int position, length, slice_tokens;

    INLINE Span(const Attention& a)
        : position(__ldcg(&a.carried->position)), length(min(position + 1, a.places)), slice_tokens(ceil_div(length, SLICES * WARP) * WARP) {}
};

// A lane's four numbers of a head: two from its first half, and the two from its second half that turn with them.
struct HeadPart {
    float numbers[4];

    static INLINE bool exists(int i, int width) { return threadIdx.x % WARP + i / 2 * WARP < width / 2; }
    static INLINE int place(int i, int width) { return threadIdx.x % WARP + i / 2 * WARP + i % 2 * (width / 2); }

    INLINE HeadPart(const float* head, int width) {
#pragma unroll
        for (int i = 0; i < 4; i++) numbers[i] = head && exists(i, width) ? __ldcg(head + place(i, width)) : 0;
    }

    INLINE void normalise(const HeadPart& norm, const Attention& a) {
        const float squares = warp_sum(squares_of({numbers[0], numbers[1], numbers[2], numbers[3]}));
        const float factor = rsqrtf(__fdividef(squares, a.width) + a.epsilon);
#pragma unroll
        for (int i = 0; i < 4; i++) numbers[i] *= factor * norm.numbers[i];
    }

    INLINE void turn(const float2 (&turns)[2]) {
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            const float first = numbers[2 * pair], second = numbers[2 * pair + 1];
            numbers[2 * pair] = fmaf(first, turns[pair].x, -second * turns[pair].y);
            numbers[2 * pair + 1] = fmaf(second, turns[pair].x, first * turns[pair].y);
        }
    }
};

// The cosine and the sine. The fast ones are exact enough only near zero, so whole turns go first, with 2π in two parts.
INLINE float2 turn_by(float angle, float scale) {
    const float turns = rintf(angle * 0.15915494f), rest = fmaf(turns, 1.7484555e-7f, fmaf(turns, -6.2831855f, angle));
    return {scale * __cosf(rest), scale * __sinf(rest)};
}

struct Attending {
    uint4 tile[2][WARP][HEAD_CHUNKS + 1];  // keys and values of 32 tokens; odd, to spread the banks
    uint4 newest[2][HEAD_CHUNKS];
    float4 queries[BLOCK_HEADS][WARP];
};

// The grid is (SLICES, kv_heads, enough for a group's heads), and a warp has one head.
template <bool BFLOAT> INLINE void attend(const Attention& a, Attending& shared) {
    constexpr int THREAD_ROWS = WARP * HEAD_CHUNKS / HELPER_THREADS;
    const int t = threadIdx.x, lane = t % WARP, warp = t / WARP, chunk = t % HEAD_CHUNKS, chunks = a.width / 8;
    const int group = a.heads / a.kv_heads, member = blockIdx.z * BLOCK_HEADS + warp, head = blockIdx.y * group + member;
    const Span span(a);
    const int start = blockIdx.x * span.slice_tokens, end = min(start + span.slice_tokens, span.length);
    const int newest = span.position % a.places;
    if (start >= end) return;

    uint4 held[2][THREAD_ROWS];
    const auto row_of = [&](int i) { return (i * HELPER_THREADS + t) / HEAD_CHUNKS; };
    const auto in_cache = [&](int side, int place) { return (side ? a.values : a.keys) + (size_t(blockIdx.y) * a.places + place) * chunks + chunk; };
    const auto load = [&](int first) {
#pragma unroll
        for (int i = 0; i < 2 * THREAD_ROWS; i++) {
            const int place = first + row_of(i / 2);
            held[i % 2][i / 2] = chunk < chunks && place < end && place != newest ? __ldcg(in_cache(i % 2, place)) : uint4{};
        }
    };
    load(start);
    const HeadPart query_norm(a.query_norm, a.width), key_norm(a.key_norm, a.width);
    float2 turns[2];
#pragma unroll
    for (int pair = 0; pair < 2; pair++)
        turns[pair] = turn_by(span.position * __ldg(a.frequencies + min(lane + pair * WARP, a.width / 2 - 1)), a.rotary_scale);
    wait_for_previous_kernel();
    let_next_kernel_start();

    // Where the slice has this token's place, warp 0 makes its key and warp 1 its value.
    const bool makes_newest = warp < 2 && start <= newest && newest < end;
    HeadPart query(member < group ? a.qkv + head * a.width : nullptr, a.width);
    HeadPart own(makes_newest ? a.qkv + (a.heads + warp * a.kv_heads + blockIdx.y) * a.width : nullptr, a.width);
    if (a.query_norm) query.normalise(query_norm, a);
    query.turn(turns);
    if (warp == 0 && a.key_norm) own.normalise(key_norm, a);
    if (warp == 0) own.turn(turns);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        if (!HeadPart::exists(i, a.width)) continue;
        const int place = HeadPart::place(i, a.width);
        ((float*)shared.queries[warp])[place] = a.scale * query.numbers[i];
        if (makes_newest) ((unsigned short*)shared.newest[warp])[place] = BFLOAT ? bfloat_bits(own.numbers[i]) : half_bits(own.numbers[i]);
    }

    float peak = minus_infinity(), total = 0;
    float4 sums = {};
#pragma unroll 1
    for (int first = start; first < end; first += WARP) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < 2 * THREAD_ROWS; i++) {
            const bool is_newest = first + row_of(i / 2) == newest && chunk < chunks;
            const uint4 bits = shared.tile[i % 2][row_of(i / 2)][chunk] = is_newest ? shared.newest[i % 2][chunk] : held[i % 2][i / 2];
            if (is_newest && blockIdx.z == 0) *in_cache(i % 2, newest) = bits;
        }
        __syncthreads();
        if (first + WARP < end) load(first + WARP);
        if (member >= group) continue;

        // A lane scores one token, and then sums its four numbers of every token's value.
        float score = 0;
#pragma unroll 4
        for (int c = 0; c < chunks; c++)
            score += add_eight<BFLOAT>(0, shared.tile[0][lane][c], shared.queries[warp][2 * c], shared.queries[warp][2 * c + 1]);
        if (first + lane >= end) score = minus_infinity();
        const float new_peak = fmaxf(peak, warp_max(score)), fading = __expf(peak - new_peak), weight = __expf(score - new_peak);
        peak = new_peak, total = fmaf(total, fading, weight), sums = sums * fading;
#pragma unroll 8
        for (int row = 0; row < WARP; row++) {
            const uint2 bits = ((const uint2*)shared.tile[1][row])[lane];
            const float2 low = widen<BFLOAT>(bits.x), high = widen<BFLOAT>(bits.y);
            const float w = __shfl_sync(ALL_LANES, weight, row);
            sums = {fmaf(w, low.x, sums.x), fmaf(w, low.y, sums.y), fmaf(w, high.x, sums.z), fmaf(w, high.y, sums.w)};
        }
    }
    if (member >= group) return;
    Slice& slice = a.slices[head * SLICES + blockIdx.x];
    slice.sums[lane] = sums, total = warp_sum(total);
    if (lane == 0) slice.peak = peak, slice.total = total;
}

KERNEL(HELPER_THREADS) dense_attend(Attention a) {
    __shared__ Attending shared;
    a.bfloat ? attend<true>(a, shared) : attend<false>(a, shared);
}

// A block has one head. A sink is one more score, with no value.
KERNEL(HELPER_THREADS) dense_merge(Attention a) {
    constexpr int WARPS = HELPER_THREADS / WARP, WARP_SLICES = SLICES / WARPS, LANE_SLICES = SLICES / WARP;
    __shared__ float4 partial[WARPS][WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    let_next_kernel_start();
    const Span span(a);
    const int count = ceil_div(span.length, span.slice_tokens);
    const Slice* slices = a.slices + blockIdx.x * SLICES;
    const float sink = a.sinks ? __ldg(a.sinks + blockIdx.x) : minus_infinity();
    wait_for_previous_kernel();

    float4 sums[WARP_SLICES];
    float2 peak_and_total[LANE_SLICES];
#pragma unroll
    for (int i = 0, s = warp; i < WARP_SLICES; i++, s += WARPS) sums[i] = s < count ? __ldcg(slices[s].sums + lane) : float4{};
    float peak = sink, total = 0, weights[LANE_SLICES];
#pragma unroll
    for (int i = 0, s = lane; i < LANE_SLICES; i++, s += WARP) {
        peak_and_total[i] = s < count ? __ldcg((const float2*)&slices[s].peak) : float2{minus_infinity(), 0};
        peak = fmaxf(peak, peak_and_total[i].x);
    }
    peak = warp_max(peak);
#pragma unroll
    for (int i = 0; i < LANE_SLICES; i++) weights[i] = __expf(peak_and_total[i].x - peak), total = fmaf(weights[i], peak_and_total[i].y, total);
    total = warp_sum(total) + __expf(sink - peak);

    float4 sum = {};
#pragma unroll
    for (int i = 0; i < WARP_SLICES; i++) sum = sum + sums[i] * __shfl_sync(ALL_LANES, weights[i * WARPS / WARP], i * WARPS % WARP + warp);
    partial[warp][lane] = sum;
    __syncthreads();
    if (warp || lane >= a.width / 4) return;
#pragma unroll
    for (int other = 1; other < WARPS; other++) sum = sum + partial[other][lane];
    a.y[blockIdx.x * (a.width / 4) + lane] = sum * __fdividef(1, total);
}
