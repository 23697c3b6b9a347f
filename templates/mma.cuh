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

INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

template <bool INTEGERS, bool = TENSOR_CORES<INTEGERS>> struct Mma {
    struct Rows {
        unsigned words[4];

        INLINE void load(const uint4* planes) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "r"(shared_address(planes + threadIdx.x % WARP)) : "memory");
        }
    };

    struct Columns {
        unsigned words[2];

        INLINE void load(const uint4* stage, int chunk) {
            asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                         : "=r"(words[0]), "=r"(words[1])
                         : "r"(shared_address(stage + InputStage<INTEGERS>::at(threadIdx.x % 8, chunk + threadIdx.x / 8 % 2))) : "memory");
        }
    };

    // Adds the products of int8 in COUNT planes, from plane FIRST on.
    template <int FIRST, int COUNT> static INLINE void add(int (&d)[4], const Rows& rows, const Columns& columns) {
        const unsigned *a = rows.words + 2 * FIRST, *b = columns.words + FIRST;
        if constexpr (ARCH < 80) {
#pragma unroll
            for (int i = 0; i < 2 * COUNT; i++)
                asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                    : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]));
        } else if constexpr (COUNT == 1) {
            asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
        } else {
            asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
        }
    }

    // Adds the products of bfloat16.
    static INLINE void add(float (&d)[4], const Rows& rows, const Columns& columns) {
        const unsigned *a = rows.words, *b = columns.words;
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    }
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
