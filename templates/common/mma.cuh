// The product of 16 rows and 8 columns, 32 bytes deep, from shared memory. Lane 4g + t gets rows g and g + 8 of
// columns 2t and 2t + 1. Where a card lacks the instruction, each lane works out those four by itself.
//
// The rows lie as in a slot, in two planes of 16 chunks.

// A step of the columns: four Inputs or 64 bfloat16 each. Chunks change places within runs of LANES, so that eight
// columns' lie in different banks. Padding would do that too, but makes the copies four times as slow.
template <bool INTEGERS> struct InputStage {
    static constexpr int PART_CHUNKS = INTEGERS ? 3 : 4, COLUMN_CHUNKS = INTEGERS ? 12 : 8, LANES = INTEGERS ? 4 : 8;

    static INLINE int at(int column, int chunk) { return column * COLUMN_CHUNKS + (chunk ^ (column & 7) >> INTEGERS); }
};

template <bool INTEGERS> constexpr bool TENSOR_CORES = ARCH >= (INTEGERS ? 75 : 80);

template <bool INTEGERS, bool = TENSOR_CORES<INTEGERS>> struct Mma {
    struct Rows {
        unsigned words[4];

        INLINE void load(const uint4* planes) { ldmatrix_x4(words, planes + threadIdx.x % WARP); }
    };

    struct Columns {
        unsigned words[2];

        INLINE void load(const uint4* stage, int chunk) {
            ldmatrix_x2(words, stage + InputStage<INTEGERS>::at(threadIdx.x % 8, chunk + threadIdx.x / 8 % 2));
        }
    };

    // Adds the products of int8 in COUNT planes, from plane FIRST on.
    template <int FIRST, int COUNT> static INLINE void add(int (&d)[4], const Rows& rows, const Columns& columns) {
        const unsigned *a = rows.words + 2 * FIRST, *b = columns.words + FIRST;
        if constexpr (ARCH < 80) {
#pragma unroll
            for (int i = 0; i < 2 * COUNT; i++) mma_m8n8k16_s8(d[i % 2 * 2], d[i % 2 * 2 + 1], a[i], b[i / 2]);
        } else if constexpr (COUNT == 1) {
            mma_m16n8k16_s8(d, a, b);
        } else {
            mma_m16n8k32_s8(d, a, b);
        }
    }

    // Adds the products of bfloat16.
    static INLINE void add(float (&d)[4], const Rows& rows, const Columns& columns) { mma_m16n8k16_bf16(d, rows.words, columns.words); }
};

template <bool INTEGERS> struct Mma<INTEGERS, false> {
    struct Lines {
        unsigned words[2][8];

        template <class Place> INLINE void load(const uint4* chunks, Place place) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint4 chunk = chunks[place(i / 2, i % 2)];
                unsigned* to = words[i / 2] + i % 2 * 4;
                to[0] = chunk.x, to[1] = chunk.y, to[2] = chunk.z, to[3] = chunk.w;
            }
        }
    };

    struct Rows : Lines {
        INLINE void load(const uint4* planes) {
            Lines::load(planes + threadIdx.x % WARP / 4, [](int line, int plane) { return plane * TILE_ROWS + 8 * line; });
        }
    };

    struct Columns : Lines {
        INLINE void load(const uint4* stage, int chunk) {
            Lines::load(stage, [=](int line, int plane) { return InputStage<INTEGERS>::at(threadIdx.x % 4 * 2 + line, chunk + plane); });
        }
    };

    template <int FIRST, int COUNT> static INLINE void add(int (&d)[4], const Rows& rows, const Columns& columns) {
#pragma unroll
        for (int j = 4 * FIRST; j < 4 * (FIRST + COUNT); j++)
#pragma unroll
            for (int i = 0; i < 4; i++) d[i] = __dp4a(int(rows.words[i / 2][j]), int(columns.words[i % 2][j]), d[i]);
    }

    static INLINE void add(float (&d)[4], const Rows& rows, const Columns& columns) {
#pragma unroll
        for (int j = 0; j < 8; j++)
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const unsigned a = rows.words[i / 2][j], b = columns.words[i % 2][j];
                d[i] = fmaf(float_from_bits(a << 16), float_from_bits(b << 16), d[i]);
                d[i] = fmaf(float_from_bits(a & 0xffff0000u), float_from_bits(b & 0xffff0000u), d[i]);
            }
    }
};
