// One token's dense part: its embedding, products with 16-bit matrices, and the router's choice. Activations are
// float32. runtime/cuda/dense.py mirrors the arguments, here and in attention.cuh and packed.cuh.

// What a token carries from layer to layer, and from card to card. Its hidden state is the sum of the two vectors.
struct Carried {
    float residual[HIDDEN], from_experts[HIDDEN];
    int position;
};

template <bool BFLOAT> INLINE float2 widen(unsigned pair) {
    if (BFLOAT) return {float_from_bits(pair << 16), float_from_bits(pair & 0xffff0000u)};
    return {half_from_bits(pair), half_from_bits(pair >> 16)};
}

template <bool BFLOAT> INLINE float add_eight(float total, uint4 weights, float4 low, float4 high) {
    const float2 a = widen<BFLOAT>(weights.x), b = widen<BFLOAT>(weights.y), c = widen<BFLOAT>(weights.z), d = widen<BFLOAT>(weights.w);
    total = fmaf(b.y, low.w, fmaf(b.x, low.z, fmaf(a.y, low.y, fmaf(a.x, low.x, total))));
    return fmaf(d.y, high.w, fmaf(d.x, high.z, fmaf(c.y, high.y, fmaf(c.x, high.x, total))));
}

INLINE float warp_sum(float value) { return lanes_float_sum<WARP>(value); }
INLINE float warp_max(float value) { return lanes_float_max<WARP>(value); }

struct Embedding {
    const int2* token_and_position;
    const unsigned short* table;
    Carried* carried;
    float scale;
    int bfloat;
};

// The first kernel of a step, which never starts early.
KERNEL(HELPER_THREADS) dense_embed(Embedding step) {
    const int2 input = *step.token_and_position;
    const int i = blockIdx.x * HELPER_THREADS + threadIdx.x;
    let_next_kernel_start();
    if (i == 0) step.carried->position = input.y;
    if (i >= HIDDEN) return;
    const unsigned bits = step.table[size_t(input.x) * HIDDEN + i];
    step.carried->residual[i] = step.scale * (step.bfloat ? widen<true>(bits) : widen<false>(bits)).x;
    step.carried->from_experts[i] = 0;
}

struct Linear {
    const char* weights;
    const float* bias;  // or null
    int rows;           // whole blocks' worth, except in the last
};

// y = scale × (W norm(x + x_addend) + bias), where W is up to three matrices, one above the other.
struct Projection {
    Linear linears[3];
    const float4 *x, *x_addend, *norm;  // the last two may be null
    float4* normed;                     // if not null, it gets the matrices' input, unless they are packed
    float* y;
    const float* y_addend;  // if not null, the result is added to y + y_addend
    int columns;
    float scale, epsilon;
    int bfloat;

    INLINE float4 input(int quad) const { return x_addend ? x[quad] + x_addend[quad] : x[quad]; }
    INLINE float norm_factor(float squares) const { return norm ? rsqrtf(__fdividef(squares, columns) + epsilon) : 1; }
};

// The rows that a block makes. Its first threads finish one each.
struct Rows {
    Linear linear;
    int first, y_row;
    bool has_row;

    INLINE Rows(const Projection& p, int count) : linear(p.linears[0]), first(blockIdx.x * count), y_row(first + threadIdx.x) {
#pragma unroll
        for (int next = 1; next < 3; next++)
            if (first >= linear.rows) first -= linear.rows, linear = p.linears[next];
        has_row = threadIdx.x < min(count, linear.rows - first);
    }

    INLINE float bias() const { return has_row && linear.bias ? __ldg(linear.bias + first + threadIdx.x) : 0; }
    INLINE float before(const Projection& p) const { return has_row && p.y_addend ? p.y[y_row] + p.y_addend[y_row] : 0; }

    INLINE void store(const Projection& p, float value, float before) const {
        if (has_row) p.y[y_row] = fmaf(p.scale, value, before);
    }
};

// A block makes a few rows, and a thread takes eight columns of them at a time. So x never passes through shared
// memory, and the norm's divisor, which is summed beside the products, is applied at the end.
template <bool BFLOAT> INLINE void project(const Projection& p, float (&partial)[PROJECT_THREADS / WARP][PROJECTED_ROWS + 1]) {
    const int t = threadIdx.x, chunks = p.columns / 8;
    const Rows rows(p, PROJECTED_ROWS);
    float bias = 0, before = 0;
#pragma unroll 1
    for (int first = 0; first < chunks; first += blockDim.x) {
        const int chunk = min(first + t, chunks - 1);
        uint4 w[PROJECTED_ROWS];
        const char* from = rows.linear.weights + (size_t(rows.first) * chunks + chunk) * 16;
#pragma unroll
        for (int r = 0; r < PROJECTED_ROWS; r++) {
            load_weights<16, 0>(&w[r].x, from);
            if (rows.first + r + 1 < rows.linear.rows) from += chunks * 16;
        }
        float4 low = {1, 1, 1, 1}, high = low;
        if (p.norm) low = __ldg(p.norm + 2 * chunk), high = __ldg(p.norm + 2 * chunk + 1);
        if (first == 0) {
            bias = rows.bias();
            wait_for_previous_kernel();
            let_next_kernel_start();
            before = rows.before(p);
        }

        // Sums go to shared memory at once, which leaves the registers to the weights. The last is of x's squares.
        const auto add = [&](int r, float term) {
            const float sum = warp_sum(first + t < chunks ? term : 0);
            if (t % WARP == 0) partial[t / WARP][r] = first ? partial[t / WARP][r] + sum : sum;
        };
        const float4 x_low = p.input(2 * chunk), x_high = p.input(2 * chunk + 1);
        add(PROJECTED_ROWS, squares_of(x_low) + squares_of(x_high));
        low = low * x_low, high = high * x_high;
#pragma unroll
        for (int r = 0; r < PROJECTED_ROWS; r++) add(r, add_eight<BFLOAT>(0, w[r], low, high));
    }
    __syncthreads();

    const bool writes_input = p.normed && blockIdx.x == 0;
    if (!rows.has_row && !writes_input) return;
    float sum = 0, squares = 0;
    for (int warp = 0; warp < blockDim.x / WARP; warp++)
        sum += partial[warp][t % PROJECTED_ROWS], squares += partial[warp][PROJECTED_ROWS];
    const float factor = p.norm_factor(squares);
    rows.store(p, fmaf(factor, sum, bias), before);
    if (writes_input)
        for (int quad = t; quad < 2 * chunks; quad += blockDim.x) p.normed[quad] = p.input(quad) * p.norm[quad] * factor;
}

KERNEL(PROJECT_THREADS) dense_project(Projection p) {
    __shared__ float partial[PROJECT_THREADS / WARP][PROJECTED_ROWS + 1];
    p.bfloat ? project<true>(p, partial) : project<false>(p, partial);
}

struct Choice {
    const float* logits;
    int* ids;
    float* weights;
    float scale;
    int among_all;  // the softmax is over all experts, and not over the chosen
};

// The TOP_K largest logits, the largest first, and their softmax. Of equals, the lower id comes first.
KERNEL(HELPER_THREADS) dense_choose(Choice choice) {
    __shared__ __align__(16) unsigned long long keys[EXPERTS];  // no two are equal, even of NaN
    __shared__ float logits[EXPERTS], chosen[TOP_K];
    const int t = threadIdx.x;
    let_next_kernel_start();
    wait_for_previous_kernel();
    for (int e = t; e < EXPERTS; e += HELPER_THREADS) {
        const int bits = __float_as_int(logits[e] = choice.logits[e]);
        keys[e] = (unsigned long long)(bits ^ (bits >> 31 | 0x80000000u)) << 32 | ~unsigned(e);
    }
    __syncthreads();
    for (int e = t; e < EXPERTS; e += HELPER_THREADS) {
        int rank = 0;
#pragma unroll 16
        for (int other = 0; other < EXPERTS; other++) rank += keys[other] > keys[e];
        if (rank < TOP_K) choice.ids[rank] = e, chosen[rank] = logits[e];
    }
    __syncthreads();
    if (t >= WARP) return;

    const float* terms = choice.among_all ? logits : chosen;
    float total = 0;
    for (int i = t; i < (choice.among_all ? EXPERTS : TOP_K); i += WARP) total += __expf(terms[i] - chosen[0]);
    const float factor = __fdividef(choice.scale, warp_sum(total));
    for (int k = t; k < TOP_K; k += WARP) choice.weights[k] = factor * __expf(chosen[k] - chosen[0]);
}
