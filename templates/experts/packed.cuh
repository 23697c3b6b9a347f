// Dense matrices that stay quantised. They lie as an expert's do in its slot, but their shapes are run-time data.

template <class Type> struct Packed {
    static constexpr int BLOCK_WORDS = ceil_div(Type::BYTES, 4), PANEL_BYTES = TILE_ROWS * Type::BYTES, BLOCK_PARTS = Type::WEIGHTS / PART;
    static constexpr int BATCH = larger(1, PACKED_BATCH_WEIGHTS / Type::WEIGHTS);

    static INLINE void load(unsigned* w, const char* weights, int row_blocks, int row, int block) {
        const char* panel = weights + (size_t(row / TILE_ROWS) * row_blocks + block) * PANEL_BYTES;
        load_block<Type, 0>(w, panel + row % TILE_ROWS * 16, row % TILE_ROWS);
    }
};

// As `project`, with int8 activations. A block makes one tile, and each half of a warp is a strand.
template <class Type> INLINE void project_packed(const Projection& p) {
    using P = Packed<Type>;
    __shared__ float partial[PACKED_THREADS / TILE_ROWS][TILE_ROWS], squares[PACKED_THREADS / WARP];
    Input<Type>* parts = (Input<Type>*)dynamic_shared();
    const int t = threadIdx.x, strand = t / TILE_ROWS, strands = blockDim.x / TILE_ROWS;
    const int row_blocks = p.columns / Type::WEIGHTS, quads = p.columns / 4;
    const Rows rows(p, TILE_ROWS);

    unsigned w[P::BATCH][P::BLOCK_WORDS];
    const auto load = [&](int first) {
#pragma unroll
        for (int i = 0, block = first; i < P::BATCH; i++, block += strands)
            if (block < row_blocks) P::load(w[i], rows.linear.weights, row_blocks, rows.first + t % TILE_ROWS, block);
    };
    load(strand);
    Type::load_books(t, blockDim.x);
    const float bias = rows.bias();
    if (p.norm)
        for (int line = t; line < quads / 8; line += blockDim.x) prefetch_line(p.norm + 8 * line);
    wait_for_previous_kernel();
    let_next_kernel_start();
    const float before = rows.before(p);

    constexpr int AT_ONCE = 4;
    float own_squares = 0;
#pragma unroll 1
    for (int first = 0; first < quads; first += AT_ONCE * blockDim.x) {
        float4 x[AT_ONCE];
#pragma unroll
        for (int i = 0, quad = first + t; i < AT_ONCE; i++, quad += blockDim.x) {
            x[i] = p.input(min(quad, quads - 1));
            own_squares += quad < quads ? squares_of(x[i]) : 0;
            if (p.norm) x[i] = x[i] * __ldg(p.norm + min(quad, quads - 1));
        }
#pragma unroll
        for (int i = 0, quad = first + t; i < AT_ONCE; i++, quad += blockDim.x) {
            const float values[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
            write_input(parts + quad * 4 / PART, values, quad < quads);
        }
    }
    if (const float sum = warp_sum(own_squares); t % WARP == 0) squares[t / WARP] = sum;
    __syncthreads();

    float total = 0;
#pragma unroll 1
    for (int first = strand; first < row_blocks; first += strands * P::BATCH) {
        if (first != strand) load(first);
#pragma unroll
        for (int i = 0, block = first; i < P::BATCH; i++, block += strands)
            if (block < row_blocks) total = add_block<Type>(total, w[i], parts + block * P::BLOCK_PARTS);
    }
    partial[strand][t % TILE_ROWS] = total;
    __syncthreads();
    if (t >= TILE_ROWS) return;

    float sum = 0, all_squares = 0;
    for (int s = 0; s < strands; s += 2) sum += partial[s][t] + partial[s + 1][t], all_squares += squares[s / 2];
    rows.store(p, fmaf(p.norm_factor(all_squares), sum, bias), before);
}

struct Unpacking {
    const char* weights;
    uint4* y;  // [rows, columns] in 16 bits
    int rows, columns, bfloat;
};

// For a prompt, which torch multiplies. A thread has one block.
template <class Type> INLINE void unpack(const Unpacking& u) {
    using P = Packed<Type>;
    const int thread = blockIdx.x * PACKED_THREADS + threadIdx.x, row_blocks = u.columns / Type::WEIGHTS;
    const int panel = thread / TILE_ROWS, row = panel / row_blocks * TILE_ROWS + thread % TILE_ROWS, block = panel % row_blocks;
    Type::load_books(threadIdx.x, PACKED_THREADS);
    __syncthreads();
    if (row >= u.rows) return;
    unsigned w[P::BLOCK_WORDS];
    P::load(w, u.weights, row_blocks, row, block);
    uint4* y = u.y + (size_t(row) * row_blocks + block) * (Type::WEIGHTS / 8);
#pragma unroll
    for (int p = 0; p < P::BLOCK_PARTS; p++) {
        float weights[PART];
        unsigned pairs[PART / 2];
        dequantise_part<Type>(w, p, weights);
#pragma unroll
        for (int i = 0; i < PART / 2; i++) pairs[i] = u.bfloat ? pack_bfloats(weights[2 * i], weights[2 * i + 1]) : pack_halves(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
        for (int i = 0; i < PART / 8; i++) y[p * (PART / 8) + i] = {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
    }
}
