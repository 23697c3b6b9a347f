// A matrix in a slot, laid out as formats/slot.py describes: tiles of 16 rows, panels of 16 blocks, planes.

constexpr int TILE_ROWS = 16;

// The width of the plane that holds this byte of a block. The plane starts at a multiple of it.
template <class Type> __device__ constexpr int plane_width(int byte) {
    int width = 16;
    while (byte >= Type::BYTES / width * width && width > 1) width /= 2;
    return width;
}

// `chunks` is the row's place in the panel's first plane, were that 16 bytes wide.
template <class Type, int OFFSET, int BYTE = 0> INLINE void load_block(unsigned* w, const char* chunks, int tile_row) {
    if constexpr (BYTE < Type::BYTES) {
        constexpr int WIDTH = plane_width<Type>(BYTE);
        static_assert(BYTE % 4 == 0, "a plane must start a word");
        load_weights<WIDTH, OFFSET + BYTE * TILE_ROWS>(w + BYTE / 4, chunks - tile_row * (16 - WIDTH));
        load_block<Type, OFFSET, BYTE + WIDTH>(w, chunks, tile_row);
    }
}

// STRANDS threads share a row. Strand s sums blocks s, s + STRANDS and so on, and loads BATCH at a time.
template <class Type_, int ROWS_, int COLUMNS, size_t OFFSET_, int STRANDS_, int BATCH_> struct Matrix {
    using Type = Type_;
    static constexpr size_t OFFSET = OFFSET_;
    static constexpr int ROWS = ROWS_, STRANDS = STRANDS_, BATCH = BATCH_, PARTS = COLUMNS / PART;
    static constexpr int ROW_BLOCKS = COLUMNS / Type::WEIGHTS, PANEL_BYTES = TILE_ROWS * Type::BYTES;
    static constexpr int BLOCK_WORDS = ceil_div(Type::BYTES, 4), BATCH_WORDS = BATCH * BLOCK_WORDS;

    static INLINE bool exists(int block) { return ROW_BLOCKS % (STRANDS * BATCH) == 0 || block < ROW_BLOCKS; }

    // Where a strand starts within the slot.
    static INLINE size_t start(unsigned row, int strand) {
        return OFFSET + (row / TILE_ROWS * ROW_BLOCKS + strand) * PANEL_BYTES + row % TILE_ROWS * 16;
    }

    // Starts the loads of the batch that begins with `block`, at `chunks`.
    template <int I = 0> static INLINE void load(unsigned* w, const char* chunks, unsigned row, int block) {
        if constexpr (I < BATCH) {
            if (exists(block)) load_block<Type, I * STRANDS * PANEL_BYTES>(w + I * BLOCK_WORDS, chunks, row % TILE_ROWS);
            load<I + 1>(w, chunks, row, block + STRANDS);
        }
    }

    // One strand's share of a row, whose first batch `load` has put in `w`.
    static INLINE float sum(unsigned* w, const char* chunks, unsigned row, int strand, const Input<Type>* input) {
        float total = 0;
#pragma unroll 1
        for (int first = 0; first < ROW_BLOCKS; first += STRANDS * BATCH) {
            if (first) load(w, chunks + first * PANEL_BYTES, row, first + strand);
#pragma unroll
            for (int i = 0; i < BATCH; i++) {
                const int block = first + strand + i * STRANDS;
                if (exists(block)) total = add_block<Type>(total, w + i * BLOCK_WORDS, input + block * (Type::WEIGHTS / PART));
            }
        }
        return total;
    }
};
