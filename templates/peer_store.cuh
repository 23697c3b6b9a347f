// Peer store: a copy into another card's memory, or mapped host memory, that a graph can capture. When all of
// it has landed, `*arrived` there is set to the number of copies so far. A replay freezes arguments, so that
// number lives on this card. Any grid will do.

struct Sender {
    unsigned blocks_done, sequence;  // both start at 0
};

KERNEL(HELPER_THREADS) peer_store(uint4* target, const uint4* source, size_t chunks, Sender* sender, volatile unsigned* arrived) {
    for (size_t i = blockIdx.x * HELPER_THREADS + threadIdx.x; i < chunks; i += gridDim.x * HELPER_THREADS) target[i] = source[i];
    __threadfence_system();
    __syncthreads();
    if (threadIdx.x == 0 && atomicInc(&sender->blocks_done, gridDim.x - 1) == gridDim.x - 1) {
        __threadfence_system();
        *arrived = ++sender->sequence;
    }
}
