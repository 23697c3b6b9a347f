// The CPU's share of the misses. The host cannot see a graph replay, so it polls a mailbox in mapped memory.

// Sends x and the CPU's pairs, whose slots `route` has marked. One whole block calls it.
INLINE void request_cpu(const Call& call, const size_t* addresses) {
    const Cpu& cpu = call.cpu;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < call.tokens * TOP_K; pair += HELPER_THREADS)
        cpu.ids[pair] = addresses[pair] == CPU_SLOT ? call.expert(pair / TOP_K, pair % TOP_K) : -1;
    Tensor x = call.x;
    if (call.far_x) x.data = (char*)call.far_x;  // other blocks are still fetching it
#pragma unroll 2
    for (int quad = threadIdx.x; quad < call.tokens * (HIDDEN / 4); quad += HELPER_THREADS) {
        float values[4];
        x.to_floats(x.load_quad_bits(x.at(quad / (HIDDEN / 4), quad % (HIDDEN / 4) * 4)), values);
        ((float4*)cpu.x)[quad] = {values[0], values[1], values[2], values[3]};
    }
    if (threadIdx.x == 0) cpu.mailbox->layer = call.layer, cpu.mailbox->tokens = call.tokens;
    __syncthreads();
    if (threadIdx.x) return;
    const unsigned request = ++*cpu.requests;
    __threadfence_system();
    *(volatile unsigned*)&cpu.mailbox->requested = request;
}

// In a prompt the CPU takes only the experts that cannot be streamed, a few tokens at a time. One block.
KERNEL(HELPER_THREADS) ask_cpu(Call call) {
    size_t* addresses = (size_t*)call.slots.numbers.data;
    bool any = false;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < call.tokens * TOP_K; pair += HELPER_THREADS) {
        const int id = call.expert(pair / TOP_K, pair % TOP_K);
        const bool for_cpu = id >= 0 && call.experts[id].only_cpu();
        addresses[pair] = for_cpu ? CPU_SLOT : NO_SLOT;
        any |= for_cpu;
    }
    if (__syncthreads_or(any)) request_cpu(call, addresses);
}

// Waits until the CPU has served a request. Unless it may be patient, it gives up well before a 2 s watchdog
// would reset the card. It does so much sooner if the CPU has stopped, or an earlier wait gave up, which `late` says.
INLINE bool await_served(const volatile Mailbox* mailbox, unsigned wanted, const volatile int* late) {
    const auto start = now_ns();
    while (int(mailbox->served - wanted) < 0) {
        const auto waited = now_ns() - start;
        if (waited > 10'000'000 && (*late || mailbox->stopped)) return false;
        if (waited > 1'500'000'000 && !mailbox->patient) return false;
    }
    __threadfence();
    return true;
}

// Waits for the CPU's rows, and puts them among the card's own. The grid is (1, TOP_K, tokens).
KERNEL(HELPER_THREADS) collect(Call call) {
    const int k = blockIdx.y, token = blockIdx.z, pair = token * TOP_K + k;
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (((const size_t*)call.slots.numbers.data)[pair] != CPU_SLOT) return;

    const bool late = threadIdx.x == 0 && !await_served(call.cpu.mailbox, *call.cpu.requests, &call.status->cpu_late);
    if (late) call.status->cpu_late = call.layer + 1;
    const bool spoilt = __syncthreads_or(late);
#pragma unroll 4
    for (int quad = threadIdx.x; quad < HIDDEN / 4; quad += HELPER_THREADS) {
        const float nan = not_a_number();
        const float4 values = __ldcv((const float4*)call.cpu.rows + pair * (HIDDEN / 4) + quad);
        ((float4*)call.rows)[pair * (HIDDEN / 4) + quad] = spoilt ? float4{nan, nan, nan, nan} : values;
    }
}
