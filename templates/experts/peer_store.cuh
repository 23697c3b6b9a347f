// What goes from card to card. A target is another card's memory or mapped host memory, and events order the
// cards, so nothing here spins. Unlike a peer memcpy, a graph can capture these.

// The calling threads, of which this is number `thread` of `threads`, copy bytes of any alignment.
INLINE void copy_bytes(char* target, const char* source, size_t bytes, size_t thread, size_t threads) {
    const size_t chunks = (size_t(target) | size_t(source)) % 16 ? 0 : bytes / 16;
    for (size_t i = thread; i < chunks; i += threads) ((uint4*)target)[i] = __ldcv((const uint4*)source + i);
    for (size_t i = chunks * 16 + thread; i < bytes; i += threads) target[i] = __ldcv(source + i);
}

// Any grid will do.
KERNEL(HELPER_THREADS) peer_store(char* target, const char* source, size_t bytes) {
    copy_bytes(target, source, bytes, blockIdx.x * HELPER_THREADS + threadIdx.x, gridDim.x * HELPER_THREADS);
}

// A *message* is what a peer needs of a call: the rows of x, back to back, and then the ids as int32.
struct Messages {
    char* to[7];  // null after the last
};

// The grid is (HIDDEN / 4 / HELPER_THREADS, 1, tokens).
KERNEL(HELPER_THREADS) send(Call call, Messages messages) {
    wait_for_previous_kernel();
    const int token = blockIdx.z, quad = blockIdx.x * HELPER_THREADS + threadIdx.x;
    const uint4 bits = call.x.load_quad_bits(call.x.at(token, 4 * min(quad, HIDDEN / 4 - 1)));
    const int id = quad < TOP_K ? call.expert(token, quad) : 0;
#pragma unroll
    for (char* message : messages.to) {
        if (!message) return;
        const Tensor x = {message, HIDDEN, call.x.dtype};
        if (quad < TOP_K) ((int*)x.at(call.tokens, 0))[token * TOP_K + quad] = id;
        if (quad >= HIDDEN / 4) continue;
        if (x.dtype == FLOAT32) *(uint4*)x.at(token, 4 * quad) = bits;
        else *(uint2*)x.at(token, 4 * quad) = {bits.x, bits.y};
    }
}
