// The delta rule over a prompt, token by token in float32, so no bit depends on how the prompt is cut. The rows of a
// state do not meet, so a block keeps BLOCK_ROWS of them in registers, while tokens pass through shared memory.
// The grid is (VALUE_HEADS × a head's blocks, segments).

constexpr int BLOCK_ROWS = THREADS / PARTS, HEAD_BLOCKS = HEAD_DIM / BLOCK_ROWS, TILE_TOKENS = 16;

struct Token {
    float4 query[HEAD_DIM / 4], key[HEAD_DIM / 4];
    float values[BLOCK_ROWS];
    float2 gates[2];  // of two neighbouring heads, which makes a whole chunk
};

INLINE void copy_tokens(Token* tile, const float* rows, int count, int head, int first_value) {
    constexpr int CHUNKS = sizeof(Token) / 16, VECTOR_CHUNKS = HEAD_DIM / 4;
    for (int i = threadIdx.x; i < min(count, TILE_TOKENS) * CHUNKS; i += THREADS) {
        const int chunk = i % CHUNKS, vector = chunk / VECTOR_CHUNKS;
        const int place = vector < 2           ? (vector * KEY_HEADS + key_head_of(head)) * HEAD_DIM + chunk % VECTOR_CHUNKS * 4
                          : chunk < CHUNKS - 1 ? 2 * KEY_HEADS * HEAD_DIM + first_value + (chunk - 2 * VECTOR_CHUNKS) * 4
                                               : CHANNELS + head / 2 * 4;
        copy_chunk((uint4*)tile + i, rows + i / CHUNKS * ROW_FLOATS + place);
    }
    commit_copies();
}

INLINE void delta_scan(const Arguments& a) {
    __shared__ Token tiles[2][TILE_TOKENS];
    const int head = blockIdx.x / HEAD_BLOCKS, thread = blockIdx.x % HEAD_BLOCKS * THREADS + threadIdx.x, first_value = blockIdx.x * BLOCK_ROWS;
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Segment segment = a.batch->segments[blockIdx.y];
    const float* rows = a.convolved + size_t(segment.first_row) * ROW_FLOATS;
    float* y = a.y + size_t(segment.first_row) * WIDTH + first_value + threadIdx.x / PARTS;
    State& state = state_of(a, segment.sequence);
    Part own;
    own.load(state, head, thread);

    copy_tokens(tiles[0], rows, segment.rows, head, first_value);
#pragma unroll 1
    for (int left = segment.rows, turn = 0; left > 0; left -= TILE_TOKENS, turn ^= 1) {
        await_copies<0>();
        __syncthreads();
        rows += TILE_TOKENS * ROW_FLOATS;
        copy_tokens(tiles[turn ^ 1], rows, left - TILE_TOKENS, head, first_value);
#pragma unroll 4
        for (int n = 0; n < min(left, TILE_TOKENS); n++, y += WIDTH) {
            const Token& token = tiles[turn][n];
            const float2 gates = token.gates[head % 2];
            own.take_in(Part::of(token.key), 1, token.values[threadIdx.x / PARTS], gates.x, gates.y);
            const float result = own.dot(Part::of(token.query));
            if (threadIdx.x % PARTS == 0) *y = result;
        }
    }
    own.store(state, head, thread);
}
