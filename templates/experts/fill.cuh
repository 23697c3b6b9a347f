// Fill: copies experts from mapped host memory, at any alignment, into slots, and lays them out in panels.
// A block takes a *piece* at a time: up to FILL_ROW_BYTES of each of a tile's rows. While it lays one out from
// shared memory, the whole of the next is on its way into registers, so a few blocks keep the link busy.

constexpr int FILL_ROW_BYTES = 2048, LINE_BYTES = 128;

template <class M> struct Piece {
    using Type = typename M::Type;
    static constexpr int ROW_BYTES = M::ROW_BLOCKS * Type::BYTES;
    static constexpr int PER_TILE = ceil_div(M::ROW_BLOCKS, FILL_ROW_BYTES / Type::BYTES);
    static constexpr int PANELS = ceil_div(M::ROW_BLOCKS, PER_TILE);
    static constexpr int COUNT = M::ROWS / TILE_ROWS * PER_TILE;

    // A whole tile is one run of the source, which the link carries best. Part of one is a run per row.
    static constexpr int RUNS = PER_TILE == 1 ? 1 : TILE_ROWS, RUN_ROWS = TILE_ROWS / RUNS;
    static constexpr int RUN_CHUNKS = (ceil_div(RUN_ROWS * PANELS * Type::BYTES, LINE_BYTES) + 1) * (LINE_BYTES / 16);
    static constexpr int THREAD_CHUNKS = ceil_div(RUNS * RUN_CHUNKS, HELPER_THREADS);

    // A panel has as many 16-byte chunks as a block has bytes, and chunk n lies in the plane of byte n. In the
    // *plain* planes, a chunk is 16 bytes that follow one another in the source too.
    static constexpr int PLAIN_PLANES = (Type::BYTES - Type::LEAD_BYTES) / 16, OTHER_CHUNKS = Type::BYTES - 16 * PLAIN_PLANES;

    const char* source;
    uint4* target;
    int panels;

    INLINE Piece(int number, const char* matrix, char* slot) {
        const int tile = number / PER_TILE, first_panel = number % PER_TILE * PANELS;
        source = matrix + size_t(tile) * TILE_ROWS * ROW_BYTES + first_panel * Type::BYTES;
        target = (uint4*)(slot + M::OFFSET) + (tile * M::ROW_BLOCKS + first_panel) * Type::BYTES;
        panels = min(PANELS, M::ROW_BLOCKS - first_panel);
    }

    INLINE int skew(int run) const { return int(size_t(source + run * ROW_BYTES) % LINE_BYTES); }

    // Of a block's first byte, in shared memory.
    INLINE int place(int row, int panel) const {
        return (RUNS == 1 ? skew(0) + row * ROW_BYTES : skew(row) + row * RUN_CHUNKS * 16) + panel * Type::BYTES;
    }

    // A warp asks for whole lines, which the link carries best. What lies beyond a run is in the same pages.
    INLINE void fetch(uint4* chunks) const {
#pragma unroll
        for (int n = 0, i = threadIdx.x; n < THREAD_CHUNKS; n++, i += HELPER_THREADS) {
            const int run = i / RUN_CHUNKS, at = i % RUN_CHUNKS * 16 - skew(run);
            if (run < RUNS && at > -16 && at < RUN_ROWS * panels * Type::BYTES) chunks[n] = load_once(source + run * ROW_BYTES + at);
        }
    }

    // Lanes go along two rows, which spreads the banks and still writes whole sectors.
    INLINE void lay_out_plain(const unsigned* shared) const {
        constexpr int ROW_CHUNKS = PANELS * PLAIN_PLANES;
        for (int i = threadIdx.x; i < TILE_ROWS * ROW_CHUNKS; i += HELPER_THREADS) {
            const int row = i / 2 / ROW_CHUNKS * 2 + i % 2, panel = i / 2 % ROW_CHUNKS / PLAIN_PLANES, plane = i / 2 % PLAIN_PLANES * 16;
            if (panel >= panels) continue;
            const int at = place(row, panel) + Type::LEAD_BYTES + plane;
            const auto word = [&](int n) { return permute(shared[at / 4 + n], shared[at / 4 + n + 1], 0x3210 + at % 4 * 0x1111); };
            target[panel * Type::BYTES + plane + row] = {word(0), word(1), word(2), word(3)};
        }
    }

    INLINE void lay_out_others(const unsigned char* shared) const {
        for (int i = threadIdx.x; i < panels * OTHER_CHUNKS; i += HELPER_THREADS) {
            const int panel = i / OTHER_CHUNKS, chunk = 16 * PLAIN_PLANES + i % OTHER_CHUNKS;
            const int width = plane_width<Type>(chunk), plane = chunk & -width, width_log2 = __ffs(width) - 1;
            unsigned words[4] = {};
#pragma unroll
            for (int j = 0; j < 16; j++) {
                const int in_plane = (chunk - plane) * 16 + j;
                const int byte = (plane + (in_plane & (width - 1)) + Type::LEAD_BYTES) % Type::BYTES;
                words[j / 4] |= unsigned(shared[place(in_plane >> width_log2, panel) + byte]) << j % 4 * 8;
            }
            target[panel * Type::BYTES + chunk] = {words[0], words[1], words[2], words[3]};
        }
    }

    INLINE void lay_out(const uint4* shared) const {
        if constexpr (PLAIN_PLANES > 0) lay_out_plain((const unsigned*)shared);
        if constexpr (OTHER_CHUNKS > 0) lay_out_others((const unsigned char*)shared);
    }
};

// Does the jobs from `first` on, and at most `most` of the whole ones. Any grid will do.
// It notes when it ended, unless `end_ns` is null. `collect` may start at once, if that comes next.
template <class Layer> INLINE void fill(const Jobs* jobs, int first, int most, unsigned* end_ns, bool before_collect) {
    using Gate = Piece<typename Layer::Gate>;
    using Up = Piece<typename Layer::Up>;
    using Down = Piece<typename Layer::Down>;
    constexpr int UP_START = Layer::GATED ? Gate::COUNT : 0, DOWN_START = UP_START + Up::COUNT, PIECES = DOWN_START + Down::COUNT;
    constexpr int THREAD_CHUNKS = larger(Gate::THREAD_CHUNKS, larger(Up::THREAD_CHUNKS, Down::THREAD_CHUNKS));
    __shared__ uint4 shared[THREAD_CHUNKS * HELPER_THREADS];
    wait_for_previous_kernel();
    if (before_collect) let_next_kernel_start();

    // A job is read before the link's loads are sent, since a later load might wait behind them.
    const JobCounts counts = jobs->counts;
    const int whole = min(counts.whole - first, most), count = whole * PIECES + counts.downs * Down::COUNT + counts.gate_ups * DOWN_START;
    const auto as_if_whole = [&](int i) {
        const int beyond = i - whole * PIECES;
        return beyond < 0 ? i : i + (counts.downs ? (beyond / Down::COUNT + 1) * DOWN_START : beyond / DOWN_START * Down::COUNT);
    };
    const auto job_of = [&](int i) { return i < count ? jobs->list[first + as_if_whole(i) / PIECES] : Job{}; };
    const auto with_piece = [&](const Job& job, int i, auto use) {
        const int piece = as_if_whole(i) % PIECES;
        if (piece < UP_START) use(Gate(piece, job.matrices[0], job.slot));
        else if (piece < DOWN_START) use(Up(piece - UP_START, job.matrices[1], job.slot));
        else use(Down(piece - DOWN_START, job.matrices[2], job.slot));
    };
    uint4 chunks[THREAD_CHUNKS] = {};
    const auto fetch = [&](const auto& piece) { piece.fetch(chunks); };
    Job job = job_of(blockIdx.x);
    if (int(blockIdx.x) < count) with_piece(job, blockIdx.x, fetch);
    for (int i = blockIdx.x; i < count; i += gridDim.x) {
        const int next = i + gridDim.x;
        const Job next_job = job_of(next);
        if (next >= count) let_next_kernel_start();  // any sooner, a gate_up would keep the hits off the card
#pragma unroll
        for (int n = 0; n < THREAD_CHUNKS; n++) shared[n * HELPER_THREADS + threadIdx.x] = chunks[n];
        __syncthreads();
        if (next < count) with_piece(next_job, next, fetch);
        with_piece(job, i, [&](const auto& piece) { piece.lay_out(shared); });
        __syncthreads();
        job = next_job;
    }
    if (end_ns && threadIdx.x == 0 && int(blockIdx.x) < count) *end_ns = now_ns();
}
