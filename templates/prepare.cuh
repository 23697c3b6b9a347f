// Puts x in the form that gate and up take, once for all the blocks of a window or a prompt.

template <class M> constexpr int INPUT_ROW_BYTES = M::PARTS * sizeof(Input<typename M::Type>);

template <class Layer> INLINE char* input_of(const Call& call, Role role) {
    return call.inputs + (role == UP || Layer::ONE_TYPE ? 0 : size_t(call.tokens) * INPUT_ROW_BYTES<typename Layer::Up>);
}

// Tensor cores take a float as a sum of bfloat16 *terms*: the nearest, and the nearest to what that leaves.
INLINE void split_terms(float low, float high, unsigned& first, unsigned& second) {
    first = pack_bfloats(low, high);
    second = pack_bfloats(low - float_from_bits(first << 16), high - float_from_bits(first & 0xffff0000u));
}

// A caller in bfloat16 gets one term. Nothing is lost of its x, and down's input is rounded as its own are.
INLINE int input_terms(const Call& call) { return call.x.dtype == BFLOAT16 ? 1 : 2; }

// Writes four values of a row of M's input. In a prompt, a row of floats is all its first terms and then all its
// second. The whole warp must call it.
template <class M> INLINE void write_quad(const Call& call, char* row, int first, const float (&values)[4], bool wanted) {
    if (M::Type::QUANTISED || !call.prompt.tile_pairs) return write_input((Input<typename M::Type>*)row + first / PART, values, wanted);
    uint2 terms[2];
    split_terms(values[0], values[1], terms[0].x, terms[1].x);
    split_terms(values[2], values[3], terms[0].y, terms[1].y);
#pragma unroll
    for (int term = 0; term < 2; term++)
        if (wanted && term < input_terms(call)) *(uint2*)(row + term * INPUT_ROW_BYTES<M> / 2 + first * 2) = terms[term];
}

// The grid is (HIDDEN / 4 / threads, 1, tokens).
template <class Layer> INLINE void prepare(const Call& call) {
    using Gate = typename Layer::Gate;
    using Up = typename Layer::Up;
    const size_t token = blockIdx.z;
    const int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);

    // In a prompt this runs beside `group`, which has waited. One block waits in turn, to end after it.
    if (call.is_empty()) return;
    if (!call.prompt.tile_pairs) wait_for_previous_kernel();
    let_next_kernel_start();
    float values[4];
    call.x.to_floats(call.x.load_quad_bits(call.x.at(token, min(first, HIDDEN - 4))), values);
    write_quad<Up>(call, input_of<Layer>(call, UP) + token * INPUT_ROW_BYTES<Up>, first, values, first < HIDDEN);
    if constexpr (!Layer::ONE_TYPE)
        write_quad<Gate>(call, input_of<Layer>(call, GATE) + token * INPUT_ROW_BYTES<Gate>, first, values, first < HIDDEN);
    if (blockIdx.x + blockIdx.z == 0) wait_for_previous_kernel();
}
