// A warp's 16 tokens of a quantised cache. They stay codes in registers, and become float16 just before their product.

// A lane's piece of one head: the `index`-th CHUNKS chunks of each run.
template <int CHUNKS> struct Piece {
    static constexpr int WORDS = CHUNKS * CHUNK_WORDS, LOADED_SCALES = RUNS % 2 ? 1 : 2;
    unsigned codes[RUNS][WORDS], scales[RUNS / LOADED_SCALES];

    // Zeros unless it exists.
    INLINE void load(const uint4* head, const unsigned short* its_scales, int index, bool exists) {
        *this = {};
        if (!exists) return;
#pragma unroll
        for (int run = 0; run < RUNS; run++) load_weights<4 * WORDS, 0>(codes[run], (const char*)head + 4 * (8 * CHUNK_WORDS * run + WORDS * index));
#pragma unroll
        for (int i = 0; i < RUNS / LOADED_SCALES; i++)
            load_weights<2 * LOADED_SCALES, 0>(scales + i, (const char*)(its_scales + index * CHUNKS / 4 * RUNS + i * LOADED_SCALES));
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
    // Two keep as many bytes on their way as one of float16 does. Wide heads have no registers for that.
    static constexpr int IN_FLIGHT = ARCH >= 75 && STORED_CHUNKS <= 8 ? 2 : 1, QUERY_PADDING = 1;
    Piece<2> keys[2];
    Piece<1> values[4];

    static INLINE int key_chunk(int c) { return c / 2 * 8 + threadIdx.x % 4 * 2 + c % 2; }
    INLINE uint4 key(int i, int c) const { return keys[i].chunk(c); }
    INLINE uint4 value(int i, int c) const { return values[i].chunk(c); }

    // Only the first `count` tokens exist.
    INLINE void load_keys(const uint4* first, int position, int count) {
        const unsigned short* scales = scales_of(first, position);
#pragma unroll
        for (int i = 0; i < 2; i++) keys[i].load(first + key_token(i) * STORED_CHUNKS, scales + key_token(i) * HEAD_SCALES, threadIdx.x % 4, key_token(i) < count);
    }

    INLINE void load_values(const uint4* first, int position, int count) {
        const unsigned short* scales = scales_of(first + SIDE_CHUNKS, position);
#pragma unroll
        for (int i = 0; i < 4; i++)
            values[i].load(first + SIDE_CHUNKS + value_token(i) * STORED_CHUNKS, scales + value_token(i) * HEAD_SCALES, threadIdx.x % WARP / 4, value_token(i) < count);
    }

    INLINE void put(int token, const uint4* key, const uint4* value) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (key_token(i) == token) keys[i].read(key, threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (value_token(i) == token) values[i].read(value, threadIdx.x % WARP / 4);
    }
};
