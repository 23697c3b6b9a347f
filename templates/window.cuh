// A window of up to 8 tokens. The grid is (rows / 32, TOP_K, tokens), but of the pairs that share an expert only
// the first has work: it reads the weights once, for all of them. Each pair gets the bits that it would alone.

constexpr int WINDOW = 8;

// The pairs that this block serves. Each warp works them out for itself, and lane m keeps the m-th.
struct Members {
    size_t number;  // of their slot
    int count = 0, own_pair = 0;

    INLINE Members(const Call& call) {
        constexpr int LOADS = ceil_div(WINDOW * TOP_K, WARP);
        const int lane = threadIdx.x % WARP, first = blockIdx.z * TOP_K + blockIdx.y;
        size_t numbers[LOADS];
#pragma unroll
        for (int i = 0, pair = lane; i < LOADS; i++, pair += WARP)
            numbers[i] = pair < call.tokens * TOP_K ? call.slots.number(pair % TOP_K, pair / TOP_K) : NO_SLOT;
        number = call.slots.number(blockIdx.y, blockIdx.z);
        if (number >= call.slots.count) return;

        int earlier = 0;
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            earlier += __popc(__ballot_sync(ALL_LANES, numbers[i] == number && i * WARP + lane < first));
            unsigned later = __ballot_sync(ALL_LANES, numbers[i] == number && i * WARP + lane >= first);
#pragma unroll 1
            for (; later; later &= later - 1)
                if (count++ == lane) own_pair = i * WARP + __ffs(later) - 1;
        }
        count = earlier % WINDOW ? 0 : min(count, WINDOW);  // with repeated ids, every eighth pair leads
    }

    INLINE int pair(int member) const { return __shfl_sync(ALL_LANES, own_pair, member); }

    // For a block without work. One always waits, so that the end of a kernel implies the end of the one before.
    INLINE void leave() const {
        if (blockIdx.x + blockIdx.y + blockIdx.z == 0) let_next_kernel_start(), wait_for_previous_kernel();
    }
};

// Matrix::sum for every member. A warp fetches the input of its own blocks, one member ahead of its sums.
template <class M> struct SharedStrand {
    using Part = Input<typename M::Type>;
    static constexpr int BLOCK_PARTS = M::Type::WEIGHTS / PART, BLOCK_CHUNKS = BLOCK_PARTS * sizeof(Part) / 16;
    static constexpr int CHUNKS = M::BATCH * BLOCK_CHUNKS, LOADS = ceil_div(CHUNKS, WARP), STRIDE = M::STRANDS * M::BATCH;

    static INLINE void fetch(uint4 (&chunks)[LOADS], const char* inputs, int input_row, int first_block) {
#pragma unroll
        for (int i = 0, chunk = threadIdx.x % WARP; i < LOADS; i++, chunk += WARP) {
            const int block = min(first_block + chunk / BLOCK_CHUNKS * M::STRANDS, M::ROW_BLOCKS - 1);
            if (chunk < CHUNKS) chunks[i] = __ldcg((const uint4*)inputs + (input_row * M::ROW_BLOCKS + block) * BLOCK_CHUNKS + chunk % BLOCK_CHUNKS);
        }
    }

    // ROW_PAIRS pairs share a row of `inputs`. Member m's sum goes to totals[m * TOTALS_STEP].
    template <int ROW_PAIRS, int TOTALS_STEP>
    static INLINE void sum(unsigned* w, const char* chunks, int row, int strand, const Members& members, const char* inputs, uint4* staged, float* totals) {
        const int own_row = members.own_pair / ROW_PAIRS;
        uint4 fetched[LOADS];
        fetch(fetched, inputs, __shfl_sync(ALL_LANES, own_row, 0), strand);
#pragma unroll 1
        for (int first = 0; first < M::ROW_BLOCKS; first += STRIDE) {
            if (first) M::load(w, chunks + first * M::PANEL_BYTES, row, first + strand);
#pragma unroll 1
            for (int m = 0; m < members.count; m++) {
                __syncwarp();
#pragma unroll
                for (int i = 0, chunk = threadIdx.x % WARP; i < LOADS; i++, chunk += WARP)
                    if (chunk < CHUNKS) staged[chunk] = fetched[i];
                __syncwarp();
                const bool last = m + 1 == members.count;
                const int next_row = __shfl_sync(ALL_LANES, own_row, last ? 0 : m + 1);
                if (!last || first + STRIDE < M::ROW_BLOCKS) fetch(fetched, inputs, next_row, first + strand + last * STRIDE);

                // Never true, but it keeps the assembler from decoding once for all members, in twice the registers.
                if (next_row < 0) M::load(w, chunks, row, strand);
                float total = first ? totals[m * TOTALS_STEP] : 0;
#pragma unroll
                for (int i = 0; i < M::BATCH; i++)
                    if (M::exists(first + strand + i * M::STRANDS))
                        total = add_block<typename M::Type>(total, w + i * M::BLOCK_WORDS, (const Part*)staged + i * BLOCK_PARTS);
                totals[m * TOTALS_STEP] = total;
            }
        }
    }
};

// `prepare` has waited for all earlier work, so only the inputs need this kernel's own wait.
template <class Layer> INLINE void window_gate_up(const Call& call) {
    using Gate = SharedStrand<typename Layer::Gate>;
    using Up = SharedStrand<typename Layer::Up>;
    using Thread = GateUpThread<Layer>;
    __shared__ uint4 staged[Thread::WARPS][larger(Gate::CHUNKS, Up::CHUNKS)];
    __shared__ float partial[WINDOW][Thread::WARPS][WARP];

    const int expert = Layer::BIASED ? call.expert(blockIdx.z, blockIdx.y) : 0;
    const Members members(call);
    if (!members.count) return members.leave();
    Thread own;
    own.load(call.slots.address(members.number));
    let_next_kernel_start();
    const Bias<Layer> biases[] = {{call, expert, GATE, own.row}, {call, expert, UP, own.row}};
    call.count_resident(members.number, members.count);
    load_gate_up_books<Layer>();
    if (Layer::Gate::Type::BOOK_BYTES || Layer::Up::Type::BOOK_BYTES) __syncthreads();
    wait_for_previous_kernel();

    float* totals = &partial[0][own.warp][own.lane];
    if (own.as_gate)
        Gate::template sum<TOP_K, Thread::THREADS>(own.w, own.chunks, own.row, own.strand, members, input_of<Layer>(call, GATE), staged[own.warp], totals);
    else
        Up::template sum<TOP_K, Thread::THREADS>(own.w, own.chunks, own.row, own.strand, members, input_of<Layer>(call, UP), staged[own.warp], totals);
    __syncthreads();
#pragma unroll 1
    for (int m = own.warp; m < members.count; m += Thread::WARPS) own.finish(call, members.pair(m), partial[m], biases);
}

// Writes a row for each pair, and leaves the sum to `combine`. It also serves one token whose experts are apart.
template <class Layer> INLINE void window_down(const Call& call) {
    using Down = typename Layer::Down;
    constexpr int STRANDS = Down::STRANDS, THREADS = STRANDS * WARP;
    __shared__ uint4 staged[STRANDS][SharedStrand<Down>::CHUNKS];
    __shared__ float partial[WINDOW][STRANDS][WARP];

    const int strand = threadIdx.x / WARP, lane = threadIdx.x % WARP, row = blockIdx.x * WARP + lane;
    const int expert = Layer::BIASED ? call.expert(blockIdx.z, blockIdx.y) : 0;
    const Members members(call);
    if (!members.count) return members.leave();
    const char* chunks = call.slots.address(members.number) + Down::start(row, strand);
    unsigned w[Down::BATCH_WORDS];
    Down::load(w, chunks, row, strand);
    let_next_kernel_start();
    const Bias<Layer> bias(call, expert, DOWN, row);
    Down::Type::load_books(threadIdx.x, THREADS);
    if (Down::Type::BOOK_BYTES) __syncthreads();
    wait_for_previous_kernel();

    SharedStrand<Down>::template sum<1, THREADS>(w, chunks, row, strand, members, call.inner, staged[strand], &partial[0][strand][lane]);
    __syncthreads();
#pragma unroll 1
    for (int m = strand; m < members.count; m += STRANDS) {
        float value = partial[m][0][lane];
#pragma unroll
        for (int s = 1; s < STRANDS; s++) value += partial[m][s][lane];
        call.rows[members.pair(m) * HIDDEN + row] = bias.added_to(value);
    }
}
