// Gated DeltaNet for a few rows. The grid is (VALUE_HEADS, rows), and the block of a sequence's first row does all of
// its rows. It first takes in the recent rows that were kept, and stores that state. The new rows change only the ring,
// so they can be taken back, and a step that is cut short can be run again.
//
// Without NEW_ROWS it readies the state for a prompt, and the grid is (VALUE_HEADS, segments).

struct Stepping {
    float4 vectors[3][HEAD_DIM / 4];  // the query, the key and the value
    float gates[2];                   // the share that is kept, and beta
    float squares[THREADS / WARP];
};

// A thread brings one number of each row: one of a vector, or a gate. The rest bring none.
struct Source {
    const int vector = threadIdx.x / HEAD_DIM, number = threadIdx.x % HEAD_DIM;
    const bool exists = vector < 3 || number < 2;
    int place;  // in a recent row
    Convolution convolution;
    float rate, bias;

    INLINE Source(const Arguments& a, int head) {
        const int in_row = vector < 2 ? vector * KEY_HEADS + key_head_of(head) : 2 * KEY_HEADS + head;
        place = vector < 3 ? in_row * HEAD_DIM + number : CHANNELS + 2 * head + number % 2;
        convolution.load_taps(a, min(place, CHANNELS - 1));
        rate = __ldg(a.rate + head), bias = __ldg(a.alpha_bias + head);
    }

    INLINE float of_row(const Arguments& a, int row, int head) const {
        return __ldcg(vector < 3 ? a.mixed + size_t(row) * CHANNELS + place : (number % 2 ? a.beta : a.alpha) + row * GATE_STRIDE + head);
    }

    INLINE void bring(float input, Stepping& shared) {
        convolution.see(input);
        if (vector < 3) ((float*)shared.vectors)[threadIdx.x] = convolution.result();
        else if (exists) shared.gates[number] = number ? sigmoid(input) : __expf(log_of_kept_share(input + bias, rate));
    }
};

INLINE float unit_factor(const Part& vector) { return rsqrtf(vector.dot(vector) + DELTA_EPSILON); }

INLINE void take_in(Part& own, const Stepping& shared) {
    const Part key = Part::of(shared.vectors[1]);
    own.take_in(key, unit_factor(key), ((const float*)shared.vectors[2])[threadIdx.x / PARTS], shared.gates[0], shared.gates[1]);
}

INLINE void delta_step(const Arguments& a) {
    static_assert(THREADS == HEAD_THREADS, "a block has one head");
    __shared__ Stepping shared;
    const int t = threadIdx.x, head = blockIdx.x;
    if (!NEW_ROWS) wait_for_previous_kernel(), let_next_kernel_start();

    // The kernel before this one has waited for the batch record, and the state is as an earlier step left it.
    const int first_row = NEW_ROWS ? blockIdx.y : a.batch->segments[blockIdx.y].first_row;
    const Row first = a.batch->rows[first_row];
    if (first_row && a.batch->rows[first_row - 1].sequence == first.sequence) return;
    State& state = state_of(a, first.sequence);
    Source source(a, head);
    Part own = {};
    const int taken_in = first.position ? __ldcg(state.taken_in + head) : 0;
    if (taken_in) own.load(state, head, t);
#pragma unroll
    for (int i = TAPS - 1; i > 0; i--) source.convolution.see(recent_input(state, taken_in - i, source.place));
#pragma unroll 1
    for (int position = taken_in; position < first.position; position++) {
        source.bring(recent_input(state, position, source.place), shared);
        __syncthreads();
        take_in(own, shared);
        __syncthreads();
    }
    if (taken_in < first.position || !first.position) {
        own.store(state, head, t);
        if (t == 0) state.taken_in[head] = first.position;
    }
    if (!NEW_ROWS) return;

    const int column = head * HEAD_DIM + t / PARTS;
    const bool keeps_input = source.vector < 2 ? (TILED ? head < KEY_HEADS : head % (VALUE_HEADS / KEY_HEADS) == 0) : source.exists;
    const float norm = __ldg(a.norm + t / PARTS);
    wait_for_previous_kernel();
    let_next_kernel_start();
#pragma unroll 1
    for (int row = first_row; row == first_row || (row < int(a.rows) && a.batch->rows[row].sequence == first.sequence); row++) {
        const float input = source.of_row(a, row, head), gate = __ldcg(a.gate + row * WIDTH + column);
        if (keeps_input) state.recent[(first.position + row - first_row) % RECENT_ROWS][source.place] = input;
        source.bring(input, shared);
        __syncthreads();
        take_in(own, shared);
        const Part query = Part::of(shared.vectors[0]);
        const float result = own.dot(query) * unit_factor(query) * QUERY_SCALE;
        const float squares = lanes_float_sum<WARP>(result * result);
        if (t % WARP == 0) shared.squares[t / WARP] = squares;
        __syncthreads();
        float sum = 0;
#pragma unroll
        for (int i = 0; i < THREADS / WARP; i++) sum += shared.squares[i];
        if (t % PARTS == 0) a.y[row * WIDTH + column] = result * rsqrtf(fmaf(sum, 1.0f / THREADS, EPSILON)) * norm * gate_share(gate);
    }
}
