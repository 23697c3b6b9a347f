// Fill: copies experts from mapped host memory, at any alignment, into slots, and lays them out in panels.
// A block takes a *piece* at a time: as many panels of one tile as fit in shared memory.

constexpr int FILL_ROW_BYTES = 2048, LINE_BYTES = 128;
constexpr int FILL_SHARED_CHUNKS = TILE_ROWS * ((FILL_ROW_BYTES + LINE_BYTES) / 16);

template <class M> struct Pieces {
    using Type = typename M::Type;
    static constexpr int ROW_BYTES = M::ROW_BLOCKS * Type::BYTES;
    static constexpr int PER_TILE = ceil_div(M::ROW_BLOCKS, FILL_ROW_BYTES / Type::BYTES);
    static constexpr int PANELS = ceil_div(M::ROW_BLOCKS, PER_TILE);
    static constexpr int COUNT = M::ROWS / TILE_ROWS * PER_TILE;

    // A whole tile is one run of the source, which the link carries best. Part of one is a run per row.
    static constexpr int RUNS = PER_TILE == 1 ? 1 : TILE_ROWS, RUN_ROWS = TILE_ROWS / RUNS;
    static constexpr int RUN_CHUNKS = (ceil_div(RUN_ROWS * PANELS * Type::BYTES, LINE_BYTES) + 1) * (LINE_BYTES / 16);

    static INLINE void copy(int piece, const char* source, char* slot, uint4* shared) {
        const int tile = piece / PER_TILE, first_panel = piece % PER_TILE * PANELS;
        const int panels = min(PANELS, M::ROW_BLOCKS - first_panel);
        source += size_t(tile) * TILE_ROWS * ROW_BYTES + first_panel * Type::BYTES;
        const auto skew = [=](int run) { return int(size_t(source + run * ROW_BYTES) % LINE_BYTES); };

        // A warp asks for whole lines, which the link carries best. What lies beyond a run is in the same pages.
#pragma unroll 4
        for (int i = threadIdx.x; i < RUNS * RUN_CHUNKS; i += HELPER_THREADS) {
            const int run = i / RUN_CHUNKS, at = i % RUN_CHUNKS * 16 - skew(run);
            if (at > -16 && at < RUN_ROWS * panels * Type::BYTES) shared[i] = load_once(source + run * ROW_BYTES + at);
        }
        __syncthreads();

        // A panel has as many 16-byte chunks as a block has bytes, and chunk n lies in the plane of byte n.
        uint4* target = (uint4*)(slot + M::OFFSET) + (tile * M::ROW_BLOCKS + first_panel) * Type::BYTES;
        for (int i = threadIdx.x; i < panels * Type::BYTES; i += HELPER_THREADS) {
            const int panel = i / Type::BYTES, chunk = i % Type::BYTES;
            const int width = plane_width<Type>(chunk), plane = chunk & -width, width_log2 = __ffs(width) - 1;
            unsigned words[4] = {};
#pragma unroll
            for (int j = 0; j < 16; j++) {
                const int in_plane = (chunk - plane) * 16 + j, row = in_plane >> width_log2;
                const int byte = (plane + (in_plane & (width - 1)) + Type::LEAD_BYTES) % Type::BYTES;
                const int row_start = RUNS == 1 ? skew(0) + row * ROW_BYTES : skew(row) + row * RUN_CHUNKS * 16;
                words[j / 4] |= unsigned(((const unsigned char*)shared)[row_start + panel * Type::BYTES + byte]) << j % 4 * 8;
            }
            target[i] = {words[0], words[1], words[2], words[3]};
        }
        __syncthreads();
    }
};

// Does the jobs from `first` on, and at most `most` of them. Any grid will do.
template <class Layer> INLINE void fill(const Jobs* jobs, int first, int most) {
    using Gate = Pieces<typename Layer::Gate>;
    using Up = Pieces<typename Layer::Up>;
    using Down = Pieces<typename Layer::Down>;
    constexpr int UP_START = Layer::GATED ? Gate::COUNT : 0, DOWN_START = UP_START + Up::COUNT, PIECES = DOWN_START + Down::COUNT;
    __shared__ uint4 shared[FILL_SHARED_CHUNKS];
    let_next_kernel_start();
    wait_for_previous_kernel();

    const int count = min(jobs->count - first, most);
    for (int i = blockIdx.x; i < count * PIECES; i += gridDim.x) {
        const Job job = jobs->list[first + i / PIECES];
        const int piece = i % PIECES;
        if (piece < UP_START) Gate::copy(piece, job.matrices[0], job.slot, shared);
        else if (piece < DOWN_START) Up::copy(piece - UP_START, job.matrices[1], job.slot, shared);
        else Down::copy(piece - DOWN_START, job.matrices[2], job.slot, shared);
    }
}
