// Reads a range of each listed expert's slot, and computes nothing. The grid is (chunks / 2048, length of the
// list), and -1 pads the list.
// It is launched as the decode pair is: `second` issues its loads before it waits for the kernel ahead.
extern "C" __global__ void __launch_bounds__(256)
read_experts(const uint4* first_chunk, size_t slot_chunks, int chunks, const int* ids, int second, unsigned* sink) {
#if __CUDA_ARCH__ >= 900
    if (!second) asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
    const int expert = __ldcg(ids + blockIdx.y);
    if (expert < 0) return;
    const uint4* source = first_chunk + expert * slot_chunks;
    unsigned mixed = 0;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint4 chunk = __ldcg(source + min((blockIdx.x * 8 + i) * 256 + threadIdx.x, chunks - 1));
        mixed ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
    }
    if (mixed == 0x5eed) *sink = mixed;  // keeps the loads alive
#if __CUDA_ARCH__ >= 900
    if (second) asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
