// Puts x in the form that gate and up take, once for all the blocks of a window or a prompt.

template <class Layer> INLINE char* input_of(const Call& call, Role role) {
    return call.inputs + (role == UP || Layer::ONE_TYPE ? 0 : size_t(call.tokens) * INPUT_ROW_BYTES<typename Layer::Up>);
}

// A caller in bfloat16 gets one term. Nothing is lost of its x, and down's input is rounded as its own are.
INLINE int input_terms(const Call& call) { return call.x.dtype == BFLOAT16 ? 1 : 2; }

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
    call.x.to_floats(call.x.load_quad_bits(call.x.at(token, min(first, HIDDEN - 4)), !call.prompt.tile_pairs), values);
    const int terms = call.prompt.tile_pairs ? input_terms(call) : 0;
    write_quad<Up>(terms, input_of<Layer>(call, UP) + token * INPUT_ROW_BYTES<Up>, first, values, first < HIDDEN);
    if constexpr (!Layer::ONE_TYPE)
        write_quad<Gate>(terms, input_of<Layer>(call, GATE) + token * INPUT_ROW_BYTES<Gate>, first, values, first < HIDDEN);
    if (blockIdx.x + blockIdx.z == 0) wait_for_previous_kernel();
}
