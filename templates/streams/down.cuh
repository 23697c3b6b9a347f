// The first half of a mix, with the spread before it.

// Of one block for each stream and row: it stores the stream, and sums all but the products with `down`.
struct Keeper {
    const int stream;
    Quads norm, inject[STREAMS];

    INLINE Keeper(const Arguments& a, int stream) : stream(stream), norm(Quads::of_weights(a.norm, stream)) {
#pragma unroll
        for (int n = 0; n < STREAMS; n++)
            if (INJECTS) inject[n] = Quads::of_weights(a.inject, n * STREAMS + stream);
    }

    // Gives the stream through its norm.
    INLINE Quads keep(const Arguments& a, size_t row) const {
        const Quads x = spread_stream(a, row, stream), weighted = x * norm;
        if (HAS_Y) x.store(a.streams, row * STREAMS + stream);
        float sums[1 + INJECTS * STREAMS] = {x.dot(x)};
#pragma unroll
        for (int n = 0; n < INJECTS * STREAMS; n++) sums[1 + n] = weighted.dot(inject[n]);
        sum_over_block(sums);
        const float factor = norm_factor(sums[0]);
        if (threadIdx.x == 0) {
            StreamSums& own = sums_of(a, row)[stream];
            own.factor = factor;
#pragma unroll
            for (int n = 0; n < INJECTS * STREAMS; n++) own.inject[n] = sums[1 + n];
        }
        return weighted * factor;
    }
};

// `first` is the stream's first column.
template <class Down> INLINE void write_stream(int float_terms, char* input, int first, const Quads& x) {
#pragma unroll
    for (int i = 0; i < THREAD_QUADS; i++) {
        const float values[4] = {x.of[i].x, x.of[i].y, x.of[i].z, x.of[i].w};
        write_quad<Down>(float_terms, input, first + 4 * Quads::quad(i), values, Quads::exists(i));
    }
}

// For a few rows. `down` has few rows and long ones, so a block takes just one stream's columns, which are `Part`. The
// grid is (the keeper and the blocks of its rows, STREAMS, rows).
template <class Down, class Part> INLINE void mix_down(const Arguments& a) {
    __shared__ Input<typename Part::Type> input[Part::PARTS];
    __shared__ Shares shares;
    const int stream = blockIdx.y;
    if (blockIdx.x == 0) {
        const Keeper keeper(a, stream);
        wait_for_previous_kernel();
        let_next_kernel_start();
        keeper.keep(a, blockIdx.z);
        return;
    }

    const int row = (blockIdx.x - 1) * BLOCK_ROWS<Part> + threadIdx.x % BLOCK_ROWS<Part>, strand = threadIdx.x / BLOCK_ROWS<Part>;
    const char* chunks = a.down + Down::start(row, stream * Part::ROW_BLOCKS + strand);
    unsigned w[Part::BATCH_WORDS];
    Part::load(w, chunks, row, strand);
    Part::Type::load_books(threadIdx.x, THREADS);
    const Quads norm = Quads::of_weights(a.norm, stream);
    wait_for_previous_kernel();
    let_next_kernel_start();

    write_stream<Part>(0, (char*)input, 0, spread_stream(a, blockIdx.z, stream) * norm);
    __syncthreads();
    shares.own<Part>() = Part::sum(w, chunks, row, strand, input);
    __syncthreads();
    if (strand == 0) sums_of(a, blockIdx.z)[stream].down[row] = shares.total<Part>();
}

// For a prompt, whose products are `linear_prompt`'s. The grid is (rows, STREAMS), so that neighbours share weights.
template <class Down> INLINE void mix_prepare(const Arguments& a) {
    const Keeper keeper(a, blockIdx.y);
    wait_for_previous_kernel();
    let_next_kernel_start();
    write_stream<Down>(FLOAT_TERMS, a.input + size_t(blockIdx.x) * INPUT_ROW_BYTES<Down>, blockIdx.y * HIDDEN, keeper.keep(a, blockIdx.x));
}
