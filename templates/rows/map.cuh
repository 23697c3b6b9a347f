// A function of each number that no other kernel has taken in. The grid is (QUADS / threads, rows).

enum Function { ADD, MULTIPLY, SCALE, SIGMOID, SILU };

template <Function FUNCTION> INLINE float apply(float x, float other) {
    switch (FUNCTION) {
        case ADD: return x + other;
        case MULTIPLY: return x * other;
        case SCALE: return x * CONSTANT;
        default: return __fdividef(FUNCTION == SILU ? x : 1, 1 + __expf(-x));
    }
}

template <Function FUNCTION> INLINE void map(const Arguments& a) {
    const int quad = blockIdx.x * THREADS + threadIdx.x;
    const size_t at = size_t(blockIdx.y) * QUADS + quad;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (quad >= QUADS) return;
    const float4 x = __ldcg(a.x + at), other = a.other ? __ldcg(a.other + at) : x;
    a.y[at] = {apply<FUNCTION>(x.x, other.x), apply<FUNCTION>(x.y, other.y), apply<FUNCTION>(x.z, other.z), apply<FUNCTION>(x.w, other.w)};
}
