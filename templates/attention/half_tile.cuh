// A warp's 16 tokens of a float16 cache. A sum does not mind the order of its terms, so a lane takes whole chunks:
// of keys every fourth, and of values every eighth.

struct Tile {
    static constexpr int IN_FLIGHT = 1, QUERY_PADDING = 4;
    uint4 keys[2][HEAD_CHUNKS / 4], values[4][HEAD_CHUNKS / 8];

    static INLINE int key_chunk(int c) { return 4 * c + threadIdx.x % 4; }
    INLINE uint4 key(int i, int c) const { return keys[i][c]; }
    INLINE uint4 value(int i, int c) const { return values[i][c]; }

    // Only the first `count` tokens exist.
    INLINE void load_keys(const uint4* first, int, int count) {
#pragma unroll
        for (int i = 0; i < 2; i++)
#pragma unroll
            for (int c = 0; c < HEAD_CHUNKS / 4; c++)
                keys[i][c] = key_token(i) < count ? __ldcg(first + key_token(i) * HEAD_CHUNKS + 4 * c + threadIdx.x % 4) : uint4{};
    }

    INLINE void load_values(const uint4* first, int, int count) {
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
            for (int c = 0; c < HEAD_CHUNKS / 8; c++)
                values[i][c] = value_token(i) < count ? __ldcg(first + SIDE_CHUNKS + value_token(i) * HEAD_CHUNKS + 8 * c + threadIdx.x % WARP / 4) : uint4{};
    }

    // `fresh` has the token `last` and those before it, `count` in all.
    INLINE void put(const FreshToken* fresh, int last, unsigned count) {
#pragma unroll
        for (int c = 0; c < HEAD_CHUNKS / 4; c++)
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (const unsigned back = last - key_token(i); back < count) keys[i][c] = fresh[back].sides[0][key_chunk(c)];
#pragma unroll
        for (int c = 0; c < HEAD_CHUNKS / 8; c++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (const unsigned back = last - value_token(i); back < count) values[i][c] = fresh[back].sides[1][8 * c + threadIdx.x % WARP / 4];
    }
};
