// The CPU's share of the misses. The host cannot see a graph replay, so it polls a mailbox in mapped memory.

constexpr int GATE_UP_ONLY = 1 << 16;  // added to the id of a split expert

// One whole block makes it, well before it sends it, so that the loads for one token are under way meanwhile.
struct Request {
    static constexpr int QUADS = HIDDEN / 4, LOADS = ceil_div(QUADS, HELPER_THREADS) < 4 ? ceil_div(QUADS, HELPER_THREADS) : 4;
    Tensor x;
    uint4 first_bits[LOADS];
    unsigned number;

    INLINE Request(const Call& call, bool wanted) : x(call.x), first_bits{}, number(0) {
        if (!wanted) return;
        if (call.far_x) x.data = (char*)call.far_x;  // other blocks are still fetching it
        else load(first_bits, call, 0);
        if (threadIdx.x == 0) number = __ldcg(call.cpu.requests) + 1;
    }

    INLINE void load(uint4 (&bits)[LOADS], const Call& call, int first) const {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int quad = min(first + i * HELPER_THREADS + threadIdx.x, call.tokens * QUADS - 1);
            bits[i] = x.load_quad_bits(x.at(quad / QUADS, quad % QUADS * 4));
        }
    }

    INLINE void store(const uint4 (&bits)[LOADS], const Call& call, int first) const {
#pragma unroll
        for (int i = 0, quad = first + threadIdx.x; i < LOADS; i++, quad += HELPER_THREADS) {
            float values[4];
            x.to_floats(bits[i], values);
            if (quad < call.tokens * QUADS) ((float4*)call.cpu.x)[quad] = {values[0], values[1], values[2], values[3]};
        }
    }

    INLINE void write_x(const Call& call) const {
        if (!call.far_x) store(first_bits, call, 0);
#pragma unroll 1
        for (int first = call.far_x ? 0 : LOADS * HELPER_THREADS; first < call.tokens * QUADS; first += LOADS * HELPER_THREADS) {
            uint4 bits[LOADS];
            load(bits, call, first), store(bits, call, first);
        }
    }

    // Once the block has written x and the ids.
    INLINE void send(const Call& call) const {
        const Cpu& cpu = call.cpu;
        if (threadIdx.x == 0) cpu.mailbox->layer = call.layer, cpu.mailbox->tokens = call.tokens, *cpu.requests = number;
        __syncthreads();
        if (threadIdx.x) return;
        __threadfence_system();
        *(volatile unsigned*)&cpu.mailbox->requested = number;
    }
};

// In a prompt the CPU takes only the experts that cannot be streamed, a few tokens at a time. One block.
KERNEL(HELPER_THREADS) ask_cpu(Call call) {
    bool any = false;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < call.tokens * TOP_K; pair += HELPER_THREADS) {
        const int id = call.expert(pair / TOP_K, pair % TOP_K);
        const bool for_cpu = id >= 0 && call.experts[id].only_cpu();
        call.passes.down[pair] = for_cpu ? CPU_SLOT : NO_SLOT;
        any |= for_cpu;
    }
    if (!__syncthreads_or(any)) return;
#pragma unroll 1
    for (int pair = threadIdx.x; pair < call.tokens * TOP_K; pair += HELPER_THREADS)
        call.cpu.ids[pair] = call.passes.down[pair] == CPU_SLOT ? call.expert(pair / TOP_K, pair % TOP_K) : -1;
    const Request request(call, true);
    request.write_x(call);
    request.send(call);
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

// Waits for the CPU, and puts what it has made among the card's own: a row, or down's input if the expert is split.
template <class Layer> INLINE void collect_pair(const Call& call, int pair) {
    using Down = typename Layer::Down;
    const unsigned request = __ldcg(call.cpu.requests);
    const size_t for_gate_up = call.passes.gate_up[pair], for_down = call.passes.down[pair];
    if (for_gate_up != CPU_SLOT) return;

    const bool late = threadIdx.x == 0 && !await_served(call.cpu.mailbox, request, &call.status->cpu_late);
    if (late) call.status->cpu_late = call.layer + 1;
    const bool spoilt = __syncthreads_or(late);
    const bool times = call.cpu.balances && threadIdx.x == 0 && !call.prompt.tile_pairs;
    const unsigned spent_us = times ? __ldcv(&call.cpu.mailbox->spent_us) : 0;
    const auto load = [&](const float* from, int quad) {
        const float nan = not_a_number();
        const float4 values = __ldcv((const float4*)from + quad);
        return spoilt ? float4{nan, nan, nan, nan} : values;
    };
    if (for_down == CPU_SLOT) {
#pragma unroll 4
        for (int quad = threadIdx.x; quad < HIDDEN / 4; quad += HELPER_THREADS)
            ((float4*)call.rows)[pair * (HIDDEN / 4) + quad] = load(call.cpu.rows + pair * HIDDEN, quad);
    } else {
        constexpr int QUADS = Down::PARTS * PART / 4, LOADS = ceil_div(QUADS, HELPER_THREADS);
        float4 quads[LOADS] = {};
#pragma unroll
        for (int i = 0, quad = threadIdx.x; i < LOADS; i++, quad += HELPER_THREADS)
            if (quad < QUADS) quads[i] = load(call.cpu.inner + pair * 4 * QUADS, quad);
#pragma unroll
        for (int i = 0, quad = threadIdx.x; i < LOADS; i++, quad += HELPER_THREADS) {
            const float values[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
            write_input((Input<typename Down::Type>*)call.inner + pair * Down::PARTS + quad * 4 / PART, values, quad < QUADS);
        }
    }
    if (times) call.cache->race.cpu_us = spent_us;
}

// The grid has a block for each pair. For a few rows it runs beside the kernel before it, since an earlier one has waited
// for `route`. One block waits in turn, to end after that kernel. A block beyond the pairs holds the next one back till then.
template <class Layer> INLINE void collect(const Call& call) {
    const bool holds_back = blockIdx.x == call.tokens * TOP_K;
    if (holds_back || call.prompt.tile_pairs) wait_for_previous_kernel();
    let_next_kernel_start();
    if (!holds_back) collect_pair<Layer>(call, blockIdx.x);
    if (blockIdx.x == 0) wait_for_previous_kernel();
}
