// The residual streams of hyper-connections. A row has STREAMS of HIDDEN numbers, and a block works on one.

constexpr int QUADS = HIDDEN / 4, THREAD_QUADS = ceil_div(QUADS, THREADS);

// A thread's share of HIDDEN numbers. What lies beyond them is zero.
struct Quads {
    float4 of[THREAD_QUADS];

    static INLINE int quad(int i) { return i * THREADS + threadIdx.x; }
    static INLINE bool exists(int i) { return QUADS % THREADS == 0 || quad(i) < QUADS; }

    template <class Make> static INLINE Quads from(Make make) {
        Quads made;
#pragma unroll
        for (int i = 0; i < THREAD_QUADS; i++) made.of[i] = exists(i) ? make(i) : float4{};
        return made;
    }

    // The n-th run of HIDDEN numbers.
    static INLINE Quads of_weights(const float* all, int n) { return from([=](int i) { return __ldg((const float4*)all + n * QUADS + quad(i)); }); }
    static INLINE Quads of_values(const float* all, size_t n) { return from([=](int i) { return __ldcg((const float4*)all + n * QUADS + quad(i)); }); }

    INLINE void store(float* all, size_t n) const {
#pragma unroll
        for (int i = 0; i < THREAD_QUADS; i++)
            if (exists(i)) ((float4*)all)[n * QUADS + quad(i)] = of[i];
    }

    INLINE Quads operator+(const Quads& other) const { return from([&](int i) { return of[i] + other.of[i]; }); }
    INLINE Quads operator*(const Quads& other) const { return from([&](int i) { return of[i] * other.of[i]; }); }
    INLINE Quads operator*(float factor) const { return from([&](int i) { return of[i] * factor; }); }

    INLINE float dot(const Quads& other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < THREAD_QUADS; i++)
            sum = fmaf(of[i].x, other.of[i].x, fmaf(of[i].y, other.of[i].y, fmaf(of[i].z, other.of[i].z, fmaf(of[i].w, other.of[i].w, sum))));
        return sum;
    }
};

// Makes each the sum over the whole block, which calls it once.
template <int COUNT> INLINE void sum_over_block(float (&sums)[COUNT]) {
    __shared__ float of_warps[COUNT][THREADS / WARP];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const float sum = lanes_float_sum<WARP>(sums[i]);
        if (threadIdx.x % WARP == 0) of_warps[i][threadIdx.x / WARP] = sum;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        sums[i] = 0;
#pragma unroll
        for (int warp = 0; warp < THREADS / WARP; warp++) sums[i] += of_warps[i][warp];
    }
}

INLINE float norm_factor(float squares) { return rsqrtf(fmaf(squares, 1.0f / HIDDEN, EPSILON)); }
