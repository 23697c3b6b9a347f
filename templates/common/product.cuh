// A prompt's product: some rows of a matrix times the inputs of one tile. A warp has 32 rows and all the
// *columns*, of which a pair has one, or one for each term of its floats.

template <int WARPS_, int COLUMNS_, int STAGES_, int SHARED_BYTES_> struct Tiling {
    static constexpr int WARPS = WARPS_, THREADS = WARPS * WARP, COLUMNS = COLUMNS_, SHARED_BYTES = SHARED_BYTES_;
    static constexpr int STAGES = STAGES_;  // steps of input that shared memory holds
};

// An integer sum that starts from these bits is the float MAGIC + sum, with no conversion.
constexpr int MAGIC_BITS = 0x4b400000;
constexpr float MAGIC = 12582912;

template <class M, class T> struct Product {
    using Type = typename M::Type;
    using S = Step<M>;
    using Weights = StagedWeights<M, T>;
    using Core = Mma<Type::QUANTISED>;
    using Stage = InputStage<Type::QUANTISED>;
    static constexpr int PART_CHUNKS = Stage::PART_CHUNKS, STEP_CHUNKS = Stage::COLUMN_CHUNKS, STAGE_CHUNKS = T::COLUMNS * STEP_CHUNKS;
    static constexpr int COPY_LANES = Stage::LANES;
    static constexpr int RESULT_FLOATS = WARP + 4;  // to spread the banks
    static constexpr bool AS_WARPGROUPS = WARPGROUPS && !Type::QUANTISED;
    static constexpr int PIECE = AS_WARPGROUPS && T::COLUMNS % 64 == 0 ? 64 : 16;
    static_assert(T::WARPS % (AS_WARPGROUPS ? 4 : 2) == 0, "a pass of the copies must be whole eights of columns");
    static_assert(T::SHARED_BYTES >= 16 * (T::STAGES * STAGE_CHUNKS + T::WARPS * Weights::CHUNKS), "no room for the steps");
    static_assert(T::SHARED_BYTES >= 4 * T::WARPS * T::COLUMNS * RESULT_FLOATS, "no room for the results");

    float sums[T::COLUMNS / 8][2][4] = {};

    // Multiplies `count` pairs, the n-th being pair_of(n), whose floats have so many terms. ROW_PAIRS pairs share a
    // row of `inputs`. It calls use(pair, row, values) with four rows of a pair at a time, and a whole warp at once;
    // `pair` is -1 in lanes without one. The whole block must call it.
    template <int ROW_PAIRS, class PairOf, class Use>
    INLINE void run(int count, PairOf pair_of, int float_terms, const char* matrix, const char* inputs, int* pairs, unsigned* sources, Use use) {
        uint4* staging = dynamic_shared();
        const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, first_row = (blockIdx.x * T::WARPS + warp) * WARP;
        const bool has_rows = M::ROWS % T::THREADS == 0 || first_row < M::ROWS;
        const int terms = Type::QUANTISED ? 1 : float_terms, columns = count * terms;
        Weights weights(matrix, first_row + lane, staging + T::STAGES * STAGE_CHUNKS + warp * Weights::CHUNKS);
        if (has_rows) weights.start();

        __syncthreads();
#pragma unroll 1
        for (int c = threadIdx.x; c < columns; c += T::THREADS) {
            const int pair = pairs[c] = pair_of(c >> terms / 2);
            sources[c] = unsigned(pair / ROW_PAIRS) * (INPUT_ROW_BYTES<M> / 16) + (c & terms / 2) * (INPUT_ROW_BYTES<M> / 32);
        }
        __syncthreads();

        // Columns beyond the last keep what shared memory had, and their sums are never used.
        const int copy_column = threadIdx.x / COPY_LANES, copy_lane = threadIdx.x % COPY_LANES;
        const auto copy = [&](int step) {
            if (step < S::COUNT) {
                if (has_rows) weights.copy(step);
                uint4* target = staging + (unsigned(step) % T::STAGES * STAGE_CHUNKS + Stage::at(copy_column, copy_lane));
#pragma unroll
                for (int c = 0; c < T::COLUMNS; c += T::THREADS / COPY_LANES) {
                    if (c + copy_column >= columns) break;
                    const uint4* source = (const uint4*)inputs + (sources[c + copy_column] + step * STEP_CHUNKS + copy_lane);
#pragma unroll
                    for (int chunk = 0; chunk < STEP_CHUNKS; chunk += COPY_LANES)
                        if (S::has(step, (chunk + copy_lane) / PART_CHUNKS)) copy_chunk(target + c * STEP_CHUNKS + chunk, source + chunk);
                }
            }
            commit_copies();
        };
#pragma unroll 1
        for (int step = 0; step < T::STAGES - 1; step++) copy(step);
#pragma unroll 1
        for (int step = 0; step < S::COUNT; step++) {
            if (has_rows) weights.decode(step);
            await_copies<T::STAGES - 2>();
            if constexpr (AS_WARPGROUPS) fence_for_warpgroups();
            __syncthreads();
            const auto copy_ahead = [&] { copy(step + T::STAGES - 1); };
            if (!AS_WARPGROUPS) copy_ahead();
            if (has_rows || AS_WARPGROUPS) multiply(columns, step, weights.of(step), staging + unsigned(step) % T::STAGES * STAGE_CHUNKS, copy_ahead);
            __syncwarp();
        }
        __syncthreads();
        if (!has_rows) return;

        float* results = (float*)staging + warp * T::COLUMNS * RESULT_FLOATS;
#pragma unroll
        for (int n = 0; n < T::COLUMNS / 8; n++)
#pragma unroll
            for (int i = 0; i < 8; i++)
                if (8 * n < columns) results[(8 * n + lane % 4 * 2 + i % 2) * RESULT_FLOATS + i / 2 * 8 + lane / 4] = sums[n][i / 4][i % 4];
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < count; first += 4) {
            const int member = first + lane / 8, c = min(member, count - 1) * terms;
            const float4* from = (const float4*)(results + c * RESULT_FLOATS) + lane % 8;
            const float4 quad = *from, rest = terms > 1 ? from[RESULT_FLOATS / 4] : float4{};
            float values[4] = {quad.x, quad.y, quad.z, quad.w};
            if (terms > 1) values[0] += rest.x, values[1] += rest.y, values[2] += rest.z, values[3] += rest.w;
            use(member < count ? pairs[c] : -1, first_row + lane % 8 * 4, values);
        }
    }

    // There is code for each multiple of PIECE columns, and for 8, so that none has a branch inside.
    template <int WIDTH = AS_WARPGROUPS ? PIECE : 8, class Meanwhile>
    INLINE void multiply(int columns, int step, const uint4* weights, const uint4* stage, Meanwhile meanwhile) {
        if constexpr (WIDTH < T::COLUMNS)
            if (columns > WIDTH) return multiply<WIDTH / PIECE * PIECE + PIECE>(columns, step, weights, stage, meanwhile);
#if ARCH == 90
        if constexpr (AS_WARPGROUPS) {
            typename Core::Rows rows[2 * S::PARTS][S::TERMS][2];
#pragma unroll
            for (int i = 0; i < 4 * S::PARTS * S::TERMS; i++) {
                const int slice = i / 2 / S::TERMS, term = i / 2 % S::TERMS;
                rows[slice][term][i % 2].load(weights + slice / 2 * S::PART_CHUNKS + float_planes(i % 2, term, slice % 2));
            }
            return multiply_as_warpgroup<WIDTH, PIECE>(sums, rows, S::has(step, 1) ? 4 : 2, stage, meanwhile);
        }
#endif
        constexpr int UNROLLED = !TENSOR_CORES<Type::QUANTISED> ? 1 : WIDTH == 8 || !Type::QUANTISED ? S::PARTS : 1;
#pragma unroll UNROLLED
        for (int p = 0; p < S::PARTS; p++) {
            if (!S::has(step, p)) break;
            if constexpr (Type::QUANTISED) add_integers<WIDTH>(weights + p * S::PART_CHUNKS, stage, p * PART_CHUNKS);
            else add_floats<WIDTH>(weights + p * S::PART_CHUNKS, stage, p * PART_CHUNKS);
        }
    }

    template <int WIDTH> INLINE void add_integers(const uint4* planes, const uint4* stage, int chunk) {
        constexpr int GROUPS = PART / Type::GROUP_WEIGHTS;
        typename Core::Rows rows[2];
        float scales[4][GROUPS], offsets[4][GROUPS], minimums[4][GROUPS];
#pragma unroll
        for (int r = 0; r < 4; r++) {
            if (r < 2) rows[r].load(planes + r * S::TILE_CHUNKS);
            const float4 quad = ((const float4*)planes + int(threadIdx.x % WARP / 4))[r / 2 * S::TILE_CHUNKS + 2 * TILE_ROWS + r % 2 * 8];
            const float factors[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
            for (int g = 0; g < GROUPS; g++) scales[r][g] = factors[g], offsets[r][g] = -MAGIC * factors[g], minimums[r][g] = factors[GROUPS + g];
        }
#pragma unroll
        for (int n = 0; n < WIDTH / 8; n++) {
            typename Core::Columns columns;
            columns.load(stage + 8 * n * STEP_CHUNKS, chunk);
            const float4* tails = (const float4*)stage + Stage::at(threadIdx.x % 4 * 2, chunk + 2) + 8 * n * STEP_CHUNKS;  // Input's scale and sums
            const float4 tail[2] = {tails[0], tails[STEP_CHUNKS]};
#pragma unroll
            for (int tile = 0; tile < 2; tile++)
#pragma unroll
                for (int g = 0; g < GROUPS; g++) {
                    int products[4] = {MAGIC_BITS, MAGIC_BITS, MAGIC_BITS, MAGIC_BITS};
                    if (g == 0) Core::template add<0, 2 / GROUPS>(products, rows[tile], columns);
                    else Core::template add<1, 1>(products, rows[tile], columns);
#pragma unroll
                    for (int i = 0; i < 4; i++) {
                        const int r = 2 * tile + i / 2;
                        float& sum = sums[n][tile][i];
                        sum = fmaf(fmaf(__int_as_float(products[i]), scales[r][g], offsets[r][g]), tail[i % 2].x, sum);
                        if (Type::HAS_MINIMUM) sum = fmaf(minimums[r][g], g ? tail[i % 2].z : tail[i % 2].y, sum);
                    }
                }
        }
    }

    static INLINE int float_planes(int tile, int term, int half) { return tile * S::TILE_CHUNKS + (4 * term + 2 * half) * TILE_ROWS; }

    template <int WIDTH> INLINE void add_floats(const uint4* planes, const uint4* stage, int chunk) {
        constexpr int UNROLLED = TENSOR_CORES<false> ? 2 : 1;
#pragma unroll UNROLLED
        for (int half = 0; half < 2; half++)
#pragma unroll UNROLLED
            for (int term = 0; term < S::TERMS; term++) {
                typename Core::Rows rows[2];
#pragma unroll
                for (int tile = 0; tile < 2; tile++) rows[tile].load(planes + float_planes(tile, term, half));
#pragma unroll
                for (int n = 0; n < WIDTH / 8; n++) {
                    typename Core::Columns columns;
                    columns.load(stage + 8 * n * STEP_CHUNKS, chunk + 2 * half);
#pragma unroll
                    for (int tile = 0; tile < 2; tile++) Core::add(sums[n][tile], rows[tile], columns);
                }
            }
    }
};
