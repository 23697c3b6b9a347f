// Brings a prompt's weights to shared memory, a *step* of a few parts at a time. Each warp stages its own 32
// rows, as [tile][part][plane][row] in chunks. A quantised part has two planes of signed codes and one of
// factors, and a float part four planes for each term.

struct BF16;

template <class M> struct Step {
    using Type = typename M::Type;
    static constexpr int PARTS = Type::QUANTISED ? 4 : 2, COUNT = ceil_div(M::PARTS, PARTS);
    static constexpr int TERMS = Type::QUANTISED || SAME<Type, BF16> ? 1 : 2, PLANES = Type::QUANTISED ? 3 : 4 * TERMS;
    static constexpr int PART_CHUNKS = PLANES * TILE_ROWS, TILE_CHUNKS = PARTS * PART_CHUNKS, WARP_CHUNKS = 2 * TILE_CHUNKS;

    static INLINE bool has(int step, int part) { return M::PARTS % PARTS == 0 || step * PARTS + part < M::PARTS; }

    // The panels of the tile that this lane's row is in.
    static INLINE const char* panels(const char* matrix, int row) { return matrix + size_t(row / TILE_ROWS) * (M::ROW_BLOCKS * M::PANEL_BYTES); }
};

// Any type. A lane loads a batch of its row's blocks and decodes it step by step; as soon as its registers are
// free it loads the next, which the products of a step then hide.
template <class M, class Tiling, bool = SAME<typename M::Type, BF16>> struct StagedWeights {
    using Type = typename M::Type;
    using S = Step<M>;
    static constexpr int CHUNKS = S::WARP_CHUNKS, BLOCK_PARTS = Type::WEIGHTS / PART;
    static constexpr int BATCH = ceil_div(S::PARTS, BLOCK_PARTS), BATCH_STEPS = BATCH * BLOCK_PARTS / S::PARTS;
    const int tile_row = threadIdx.x % TILE_ROWS;
    const char* panels;
    uint4* shared;
    unsigned w[BATCH * M::BLOCK_WORDS];

    INLINE StagedWeights(const char* matrix, int row, uint4* shared) : panels(S::panels(matrix, row)), shared(shared) {}

    INLINE void start() { load(0); }

    INLINE void copy(int) {}

    INLINE void decode(int step) {
        decode_step(unsigned(step) % BATCH_STEPS);
        if (unsigned(step + 1) % BATCH_STEPS == 0 && step + 1 < S::COUNT) load(unsigned(step + 1) / BATCH_STEPS);
    }

    INLINE const uint4* of(int) const { return shared; }

    template <int I = 0> INLINE void load(int batch) {
        if constexpr (I < BATCH) {
            if (M::ROW_BLOCKS % BATCH == 0 || batch * BATCH + I < M::ROW_BLOCKS)
                load_block<Type, I * M::PANEL_BYTES>(w + I * M::BLOCK_WORDS, panels + batch * BATCH * M::PANEL_BYTES + tile_row * 16, tile_row);
            load<I + 1>(batch);
        }
    }

    template <int STEP = 0> INLINE void decode_step(int step) const {
        if constexpr (STEP + 1 < BATCH_STEPS)
            if (step != STEP) return decode_step<STEP + 1>(step);
        uint4* target = shared + threadIdx.x % WARP / TILE_ROWS * S::TILE_CHUNKS + tile_row;
#pragma unroll
        for (int p = 0, part = STEP * S::PARTS; p < S::PARTS; p++, part++)
            decode_part(w + part / BLOCK_PARTS * M::BLOCK_WORDS, part % BLOCK_PARTS, target + p * S::PART_CHUNKS);
    }

    static INLINE void decode_part(const unsigned* block, int part, uint4* target) {
        unsigned words[4 * S::PLANES] = {};
        if constexpr (Type::QUANTISED) {
            constexpr int GROUPS = PART / Type::GROUP_WEIGHTS;
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const unsigned codes = Type::four_codes(block, 8 * part + j);
                words[j] = Type::BIAS ? (codes + (128 - Type::BIAS) * 0x01010101u) ^ 0x80808080u : codes;
            }
#pragma unroll
            for (int g = 0, group = part * GROUPS; g < GROUPS; g++, group++) {
                words[8 + g] = __float_as_uint(Type::scale(block) * Type::group_scale(block, group));
                if constexpr (Type::HAS_MINIMUM) words[8 + GROUPS + g] = __float_as_uint(-Type::minimum(block) * Type::group_minimum(block, group));
            }
        } else {
#pragma unroll
            for (int j = 0; j < 16; j++) split_terms(Type::weight(block, PART * part + 2 * j), Type::weight(block, PART * part + 2 * j + 1), words[j], words[16 + j]);
        }
#pragma unroll
        for (int plane = 0; plane < S::PLANES; plane++)
            target[plane * TILE_ROWS] = {words[4 * plane], words[4 * plane + 1], words[4 * plane + 2], words[4 * plane + 3]};
    }
};

// A slot holds bfloat16 as tensor cores take it, so it is copied along with the inputs, several steps ahead.
template <class M, class Tiling> struct StagedWeights<M, Tiling, true> {
    using S = Step<M>;
    static constexpr int CHUNKS = Tiling::STAGES * S::WARP_CHUNKS;
    const int tile_row = threadIdx.x % TILE_ROWS;
    const uint4* source;
    uint4* shared;

    INLINE StagedWeights(const char* matrix, int row, uint4* shared) : source((const uint4*)S::panels(matrix, row) + tile_row), shared(shared) {}

    INLINE void start() {}

    INLINE void copy(int step) {
        uint4* target = of(step) + threadIdx.x % WARP / TILE_ROWS * S::TILE_CHUNKS + tile_row;
#pragma unroll
        for (int chunk = 0; chunk < S::TILE_CHUNKS; chunk += TILE_ROWS)
            if (S::has(step, chunk / S::PART_CHUNKS)) copy_chunk(target + chunk, source + step * S::TILE_CHUNKS + chunk);
    }

    INLINE void decode(int) {}

    INLINE uint4* of(int step) const { return shared + unsigned(step) % Tiling::STAGES * S::WARP_CHUNKS; }
};
