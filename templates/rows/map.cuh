// A function of each number that no other kernel has taken in. The grid is (QUADS / threads, rows).
// With SPREADS, `other` has one number for a whole row.

enum Function { ADD, MULTIPLY, SCALE, CLAMP, SIGMOID, SILU };

template <Function FUNCTION> INLINE float apply(float x, float other) {
    switch (FUNCTION) {
        case ADD: return x + other;
        case MULTIPLY: return x * other;
        case SCALE: return x * CONSTANT;
        case CLAMP: return x > CONSTANT ? CONSTANT : x < -CONSTANT ? -CONSTANT : x;
        case SIGMOID: return sigmoid(x);
        default: return silu(x);
    }
}

template <Function FUNCTION> INLINE void map(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    const size_t at = size_t(blockIdx.y) * QUADS + quad;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad >= QUADS) return;
    const float4 x = __ldcg(a.x + at);
    float4 other = x;
    if constexpr (SPREADS) other.x = other.y = other.z = other.w = __ldcg((const float*)a.other + blockIdx.y * WARP);
    else if (a.other) other = __ldcg(a.other + at);
    a.y[at] = {apply<FUNCTION>(x.x, other.x), apply<FUNCTION>(x.y, other.y), apply<FUNCTION>(x.z, other.z), apply<FUNCTION>(x.w, other.w)};
}
