// For a few rows, the tokens that a row sees are dealt out to *slices*, a pass at a time. Its position alone decides how.

constexpr int TILE_TOKENS = 16, HEAD_QUADS = VALUE_DIM / 4;

// Of a tile, lane 4g + t has the keys of two tokens, and the values of the four whose scores it gets.
INLINE int key_token(int i) { return 8 * i + threadIdx.x % WARP / 4; }
INLINE int value_token(int i) { return 8 * (i / 2) + threadIdx.x % 4 * 2 + i % 2; }

// A key and a value that are not in the cache yet, as `store_alone` leaves them.
struct FreshToken {
    uint4 sides[2][STORED_CHUNKS + ceil_div(HEAD_SCALES, 8)];
};

struct Span {
    int oldest, start, end, passes, slices;

    INLINE Span(int position)
        : oldest(oldest_seen_from(position)), start(oldest / TILE_TOKENS * TILE_TOKENS), end(end_seen_from(position)),
          passes(ceil_div(end - start, PASS_TOKENS)), slices(min(passes, SLICES)) {}
};

// One head's softmax over some tokens.
struct Partial {
    float4 sums[HEAD_QUADS];  // of the values, each times 2^(its score - peak)
    float4 peak_and_total;
};

// Four numbers of several that are taken together.
struct Merged {
    float4 sums = {};
    float peak = NO_PEAK, total = 0;

    // The first `count` of MOST, which lie `step` apart.
    template <int MOST> static INLINE Merged of(const Partial* partials, int step, int count, int quad) {
        Merged merged;
        float4 sums[MOST];
        float2 sizes[MOST];
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            sums[i] = i < count ? partials[i * step].sums[quad] : float4{};
            sizes[i] = i < count ? (const float2&)partials[i * step].peak_and_total : float2{NO_PEAK, 0};
            merged.peak = fmaxf(merged.peak, sizes[i].x);
        }
#pragma unroll
        for (int i = 0; i < MOST; i++) {
            const float weight = fast_exp2(sizes[i].x - merged.peak);
            merged.sums = merged.sums + sums[i] * weight, merged.total = fmaf(sizes[i].y, weight, merged.total);
        }
        return merged;
    }

    INLINE void store(Partial& to, int quad) const {
        to.sums[quad] = sums;
        if (quad == 0) to.peak_and_total = {peak, total, 0, 0};
    }
};

INLINE Partial* slices_of(const Arguments& a, int row, int head) { return (Partial*)a.partials + (row * HEADS + head) * SLICES; }
