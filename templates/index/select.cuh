// Finds a row's CHOSEN best blocks without sorting. No score is below zero or NaN, so their bits have their order, and a
// radix search finds those of the last one that is chosen. The blocks come out in order of position.

constexpr int BINS = 2048, THREAD_BINS = BINS / THREADS, CHOSEN_STRIDE = ceil_div(CHOSEN, WARP) * WARP;

// A thread's scores, which are neighbours. They are read again and again from L1, in a loop that is kept short, since a
// token runs this code just once and waits for each instruction of it to be fetched.
struct OwnScores {
    const Arguments& a;
    const int sequence, slot, blocks, count = 4 * ceil_div(blocks, 4 * THREADS), first = threadIdx.x * count;

    // Calls visit(block, bits). The up to three beyond the last block score nothing, and so lose even a tie.
    template <class Visit> INLINE void each(Visit visit) const {
#pragma unroll 1
        for (int block = first; block < min(first + count, blocks); block += 4) {
            const int run = block / SCORE_RUN;
            const Page page = *entry_of(a, sequence, run * SCORE_RUN * BLOCK_TOKENS);
            const uint4 four = *(const uint4*)(run_of_scores(a, page, slot, run) + block % SCORE_RUN);
            const unsigned bits[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
            for (int i = 0; i < 4; i++) visit(block + i, block + i < blocks ? bits[i] : 0);
        }
    }
};

// The whole block calls each of its functions.
struct Selector {
    int bins[BINS];  // the largest digit's first
    int of_warps[WARPS];
    int digit, rest;

    // Over all earlier threads. A barrier must come before the next call.
    INLINE int sum_before(int own) {
        const int in_warp = sum_up_to_lane(own);
        if (threadIdx.x % WARP == WARP - 1) of_warps[threadIdx.x / WARP] = in_warp;
        __syncthreads();
        const int of_warp = threadIdx.x % WARP < threadIdx.x / WARP ? of_warps[threadIdx.x % WARP] : 0;
        return in_warp - own + lanes_sum<WARP>(of_warp);
    }

    INLINE void select(const Arguments& a, int sequence, int slot, int blocks, int* chosen) {
        const OwnScores scores{a, sequence, slot, blocks};
        int* own_bins = bins + threadIdx.x * THREAD_BINS;
#pragma unroll
        for (int i = 0; i < THREAD_BINS; i++) own_bins[i] = 0;
        __syncthreads();

        unsigned least = 0;  // its leading bits, as far as they are known
        int ties = CHOSEN;   // how many are wanted of those that begin so
#pragma unroll 1
        for (int end = 31, start = 20; end > 0; end = start, start -= 10) {
            const unsigned base = least << (end - start);
            scores.each([&](int, unsigned bits) {
                if (bits >> end == least) atomicAdd(bins + (BINS - 1 - ((bits >> start) - base)), 1);
            });
            __syncthreads();
            int counts[THREAD_BINS], total = 0;
#pragma unroll
            for (int i = 0; i < THREAD_BINS; i++) total += counts[i] = own_bins[i], own_bins[i] = 0;
            int above = sum_before(total);
#pragma unroll
            for (int i = 0; i < THREAD_BINS; above += counts[i++])
                if (above < ties && ties <= above + counts[i]) digit = BINS - 1 - (threadIdx.x * THREAD_BINS + i), rest = ties - above;
            __syncthreads();
            least = base + digit, ties = rest;
        }

        int better = 0, equal = 0;
        scores.each([&](int, unsigned bits) { better += bits > least, equal += bits == least; });
        const int earlier_ties = sum_before(equal);
        __syncthreads();
        int ties_left = ties - earlier_ties, place = sum_before(better) + min(earlier_ties, ties);
        scores.each([&](int block, unsigned bits) {
            if (bits > least || (bits == least && ties_left-- > 0)) chosen[place++] = block;
        });
    }
};

INLINE void choose_all(int blocks, int* chosen) {
    for (int block = threadIdx.x; block < blocks; block += THREADS) chosen[block] = block;
}

// For a few rows. The grid is (any, rows), and the last of a row's blocks to have scored makes the choice.
INLINE void index_rows(const Arguments& a) {
    __shared__ Scorer scorer;
    __shared__ Selector selector;
    const Row row = row_of(a, blockIdx.y);
    const int blocks = whole_blocks(row.position), busy = blocks <= CHOSEN ? 1 : min(ceil_div(blocks, SCORE_RUN * WARPS), int(gridDim.x));
    if (blockIdx.x >= busy) return;
    wait_for_previous_kernel();
    let_next_kernel_start();

    int* chosen = a.blocks + blockIdx.y * CHOSEN_STRIDE;
    if (blocks <= CHOSEN) return choose_all(blocks, chosen);
    scorer.score(a, row.sequence, blockIdx.y, 1, blocks, blockIdx.y, blockIdx.x * WARPS, busy * WARPS);
    if (__syncthreads_or(threadIdx.x == 0 && arrives_last(a.tickets + blockIdx.y, busy))) selector.select(a, row.sequence, blockIdx.y, blocks, chosen);
}

// For a prompt. Each block has TOGETHER slots, and takes so many rows at a time.
INLINE void index_prompt(const Arguments& a) {
    __shared__ Scorer scorer;
    __shared__ Selector selector;
    const int slot = blockIdx.x * TOGETHER;
    wait_for_previous_kernel();

#pragma unroll 1
    for (int start = slot; start < int(a.rows); start += SCORED_ROWS)
#pragma unroll 1
        for (int first = start, rows; first < min(start + TOGETHER, int(a.rows)); first += rows) {
            const Segment segment = segment_of(a, first);
            const int position = segment.position + first - segment.first_row;
            rows = min(start + TOGETHER, segment.first_row + segment.rows) - first;
            if (const int most = whole_blocks(position + rows - 1); most > CHOSEN) scorer.score(a, segment.sequence, first, rows, most, slot, 0, WARPS);
#pragma unroll 1
            for (int n = 0; n < rows; n++) {
                int* chosen = a.blocks + size_t(first + n) * CHOSEN_STRIDE;
                if (const int blocks = whole_blocks(position + n); blocks <= CHOSEN) choose_all(blocks, chosen);
                else selector.select(a, segment.sequence, slot + n, blocks, chosen);
            }
        }
}
