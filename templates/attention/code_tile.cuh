// A warp's 16 tokens of a quantised cache. They stay codes in registers, and become float16 just before their product.

// A lane's piece of one head: the `index`-th CHUNKS chunks of each run.
template <int CHUNKS> struct Piece {
    static constexpr int WORDS = CHUNKS * CHUNK_WORDS, LOADED_SCALES = RUNS % 2 ? 1 : 2;
    unsigned codes[RUNS][WORDS], scales[RUNS / LOADED_SCALES];

    // The lane's first codes and scales in a head.
    static INLINE unsigned codes_start(int index) { return 4 * WORDS * index; }
    static INLINE unsigned scales_start(int index) { return 2 * (index * CHUNKS / 4 * RUNS); }

    // Of the head TOKEN after the one at these places. Zeros unless it exists.
    template <int TOKEN> INLINE void load(const char* its_codes, const char* its_scales, bool exists) {
        *this = {};
        if (exists) load_runs<TOKEN * STORED_CHUNKS * 16, TOKEN * HEAD_SCALES * 2>(its_codes, its_scales);
    }

    template <int CODES, int SCALES, int RUN = 0> INLINE void load_runs(const char* its_codes, const char* its_scales) {
        load_weights<4 * WORDS, CODES + 32 * CHUNK_WORDS * RUN>(codes[RUN], its_codes);
        if constexpr (RUN % LOADED_SCALES == 0) load_weights<2 * LOADED_SCALES, SCALES + 2 * RUN>(scales + RUN / LOADED_SCALES, its_scales);
        if constexpr (RUN + 1 < RUNS) load_runs<CODES, SCALES, RUN + 1>(its_codes, its_scales);
    }

    // From shared memory, as `store_alone` has left it.
    INLINE void read(const uint4* head, int index) {
        const unsigned short* own = (const unsigned short*)(head + STORED_CHUNKS) + index * CHUNKS / 4 * RUNS;
#pragma unroll
        for (int i = 0; i < RUNS * WORDS; i++) codes[i / WORDS][i % WORDS] = ((const unsigned*)head)[8 * CHUNK_WORDS * (i / WORDS) + WORDS * index + i % WORDS];
#pragma unroll
        for (int i = 0; i < RUNS / LOADED_SCALES; i++) scales[i] = LOADED_SCALES == 2 ? own[2 * i] | unsigned(own[2 * i + 1]) << 16 : own[i];
    }

    INLINE uint4 chunk(int c) const {
        const int run = c / CHUNKS;
        return expanded(codes[run] + c % CHUNKS * CHUNK_WORDS, twice(scales[run / LOADED_SCALES], run % LOADED_SCALES));
    }
};

struct Tile {
    // Two keep as many bytes on their way as one of float16 does. Wide heads have no registers for that, and narrow ones have more warps instead.
    static constexpr int IN_FLIGHT = ARCH >= 75 && CACHED_DIM > 64 && STORED_CHUNKS <= 8 ? 2 : 1, QUERY_PADDING = 1;
    Piece<2> keys[2];
    Piece<1> values[4];

    static INLINE int key_chunk(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
    INLINE uint4 key(int i, int c) const { return keys[i].chunk(c); }
    INLINE uint4 value(int i, int c) const { return values[i].chunk(c); }

    // From a tile's first codes to the scales of one of its tokens.
    static INLINE unsigned to_scales(int in_page, int token) { return (PAGE_TOKENS - in_page) * STORED_CHUNKS * 16 + (in_page + token) * HEAD_SCALES * 2; }

    // It starts with the page's token `in_page`. Only the first `count` tokens exist.
    INLINE void load_keys(const uint4* first, int in_page, int count) {
        const int token = key_token(0), index = threadIdx.x % 4;
        const char* codes = (const char*)first + (token * STORED_CHUNKS * 16 + Piece<2>::codes_start(index));
        const char* scales = (const char*)first + (to_scales(in_page, token) + Piece<2>::scales_start(index));
        keys[0].load<0>(codes, scales, token < count), keys[1].load<8>(codes, scales, token + 8 < count);
    }

    INLINE void load_values(const uint4* first, int in_page, int count) {
        const int token = value_token(0), index = threadIdx.x % WARP / 4;
        const char* codes = (const char*)first + (SIDE_CHUNKS * 16 + token * STORED_CHUNKS * 16 + Piece<1>::codes_start(index));
        const char* scales = (const char*)first + (SIDE_CHUNKS * 16 + to_scales(in_page, token) + Piece<1>::scales_start(index));
        values[0].load<0>(codes, scales, token < count), values[1].load<1>(codes, scales, token + 1 < count);
        values[2].load<8>(codes, scales, token + 8 < count), values[3].load<9>(codes, scales, token + 9 < count);
    }

    // `fresh` has the token `last` and those before it, `count` in all.
    INLINE void put(const FreshToken* fresh, int last, unsigned count) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (const unsigned back = last - key_token(i); back < count) keys[i].read(fresh[back].sides[0], threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (const unsigned back = last - value_token(i); back < count) values[i].read(fresh[back].sides[1], threadIdx.x % WARP / 4);
    }
};
