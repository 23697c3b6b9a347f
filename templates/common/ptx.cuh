// Every line of PTX, and the words that only CUDA has. NVRTC has no headers, so conversions are here too.
// The tests compile the kernels for the host, with twins of these.

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define KERNEL_WITH_REGISTERS(count) extern "C" __global__ void __maxnreg__(count)
#define CODE_BOOK __device__ __align__(16) const
#define SHARED_BOOK __shared__ __align__(16)

// Numbers

INLINE float float_from_bits(unsigned bits) { return __uint_as_float(bits); }

INLINE float half_from_bits(unsigned bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

INLINE unsigned short half_bits(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

// These two need sm_80.
INLINE unsigned round_to_halves(float low, float high) {
    unsigned bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE unsigned round_to_bfloats(float low, float high) {
    unsigned bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

INLINE unsigned subtract_halves(unsigned a, unsigned b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE unsigned multiply_halves(unsigned a, unsigned b) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// From sm_89.
INLINE unsigned halves_from_e4m3(unsigned short two_bytes) {
    unsigned halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(two_bytes));
    return halves;
}

INLINE float fast_exp2(float value) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// Each of the four low nibbles chooses one of eight bytes. With its top bit set, it gives that byte's sign eight times.
INLINE unsigned permute(unsigned low, unsigned high, unsigned nibbles) {
    unsigned bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(nibbles));
    return bytes;
}

// The assembler would otherwise copy a constant into a register anew for every `permute` that reads it.
INLINE unsigned in_register(unsigned constant) {
    unsigned lower_lanes;
    asm("mov.u32 %0, %%lanemask_lt;" : "=r"(lower_lanes));
    return constant ^ lower_lanes >> 31;
}

// Order and time

// From sm_90 a kernel starts while the one before it runs, and waits here before it reads that one's
// results. Read-only loads would be unsafe across the wait, so what a kernel writes is never read with one.
INLINE void wait_for_previous_kernel() {
#if ARCH >= 90
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_kernel_start() {
#if ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A barrier for the block's THREADS threads, which may reach it from different code.
template <int THREADS> INLINE void synchronise_apart() { asm volatile("bar.sync 1, %0;" :: "n"(THREADS) : "memory"); }

// True for the last of `count` callers, which then sees all that the others wrote before. The counter ends at zero.
INLINE bool arrives_last(unsigned* counter, unsigned count) {
    unsigned before;
#if ARCH >= 70
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
#else
    __threadfence(), before = atomicInc(counter, count - 1), __threadfence();
#endif
    return before == count - 1;
}

INLINE unsigned long long now_ns() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Memory

INLINE uint4* dynamic_shared() {
    extern __shared__ __align__(1024) uint4 dynamic_chunks[];
    return dynamic_chunks;
}

INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// Loads WIDTH bytes of weights. They are read once, so they pass L1 by; and `volatile` keeps the compiler
// from moving a load down to its first use, behind the work that is meant to hide it.
template <int WIDTH, int OFFSET> INLINE void load_weights(unsigned* w, const char* base) {
    if constexpr (WIDTH == 16)
        asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4 + %5];"
                     : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 8)
        asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2 + %3];" : "=r"(w[0]), "=r"(w[1]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 4) asm volatile("ld.global.cg.u32 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 2) asm volatile("ld.global.cg.u16 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
    if constexpr (WIDTH == 1) asm volatile("ld.global.cg.u8 %0, [%1 + %2];" : "=r"(w[0]) : "l"(base), "n"(OFFSET));
}

// No kernel writes the host's weights, so for those a read-only load is safe. On an H200 it is 2% faster.
INLINE uint4 load_once(const char* from) {
#if ARCH >= 70
    uint4 chunk;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w) : "l"(from));
    return chunk;
#else
    return __ldcg((const uint4*)from);
#endif
}

INLINE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" :: "l"(address)); }

// To shared memory. From sm_80 a copy goes on in the background, until `await_copies`.
INLINE void copy_chunk(uint4* target, const void* source) {
#if ARCH >= 80
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address(target)), "l"(source) : "memory");
#else
    *target = __ldcg((const uint4*)source);
#endif
}

INLINE void commit_copies() {
#if ARCH >= 80
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// All but those of the last few commits.
template <int LEFT> INLINE void await_copies() {
#if ARCH >= 80
    asm volatile("cp.async.wait_group %0;" :: "n"(LEFT) : "memory");
#endif
}

// Tensor cores, named as in PTX. Whole warps call these. Those with k8, and m8n8k16, need sm_75, and the rest sm_80.

INLINE void ldmatrix_x2(unsigned (&words)[2], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1]) : "r"(shared_address(row)) : "memory");
}

INLINE void ldmatrix_x4(unsigned (&words)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory");
}

INLINE void ldmatrix_x4_trans(unsigned (&words)[4], const uint4* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(shared_address(row)) : "memory");
}

INLINE void mma_m8n8k16_s8(int& d0, int& d1, unsigned a, unsigned b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(d0), "+r"(d1) : "r"(a), "r"(b));
}

INLINE void mma_m16n8k16_s8(int (&d)[4], const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

INLINE void mma_m16n8k32_s8(int (&d)[4], const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE void mma_m16n8k8_f16(float (&d)[4], const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

INLINE void mma_m16n8k16_f16(float (&d)[4], const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

INLINE void mma_m16n8k16_bf16(float (&d)[4], const unsigned* a, const unsigned* b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

#if ARCH == 90
#define SUMS_OF_8(n) "+f"(d[n][TILE][0]), "+f"(d[n][TILE][1]), "+f"(d[n][TILE][2]), "+f"(d[n][TILE][3])
#define SUMS_OF_32(n) SUMS_OF_8(n), SUMS_OF_8(n + 1), SUMS_OF_8(n + 2), SUMS_OF_8(n + 3)
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(columns)

// Starts adding the products with PIECE columns to d.
template <int TILE, int PIECE> INLINE void wgmma_bf16(float (*d)[2][4], const unsigned (&a)[4], size_t columns) {
    if constexpr (PIECE == 64)
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
                     "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                     "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;" : SUMS_OF_32(0), SUMS_OF_32(4) : OPERANDS);
    else
        asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;"
                     : SUMS_OF_8(0), SUMS_OF_8(1) : OPERANDS);
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from reading a sum before the wait.
INLINE void wgmma_result(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
#endif

// Between ordinary stores to shared memory and wgmma's reading of them.
INLINE void fence_for_warpgroups() {
#if ARCH == 90
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
#endif
