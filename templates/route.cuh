// Route: gives each pair the address of its expert's slot, and asks `fill` for the experts that are missing.
// These take the spare slots in order of id. When there are more of them than spares, a call goes in rounds:
// round r serves the r-th lot of missing experts, and round 0 the resident ones too. Pairs whose expert is at
// home on another card get no slot.
//
// Block 0 routes. On a peer whose message lies in host memory, further blocks fetch x from it meanwhile.

KERNEL(HELPER_THREADS) route(Call call) {
    __shared__ unsigned missing[ceil_div(EXPERTS, 32)];
    const int t = threadIdx.x, pairs = call.tokens * TOP_K;
    size_t* addresses = (size_t*)call.slots.numbers.data;
    for (int i = t; i < ceil_div(EXPERTS, 32); i += HELPER_THREADS) missing[i] = 0;
    wait_for_previous_kernel();
    let_next_kernel_start();

    if (blockIdx.x) {
        const size_t bytes = call.x.at(call.tokens, 0) - call.x.data;
        return copy_bytes(call.x.data, call.far_x, bytes, (blockIdx.x - 1) * HELPER_THREADS + t, (gridDim.x - 1) * HELPER_THREADS);
    }
    for (int i = t; i < call.spares; i += HELPER_THREADS) call.jobs[i].slot = nullptr;
    __syncthreads();

    bool misses = false;
    for (int pair = t; pair < pairs; pair += HELPER_THREADS) {
        const int id = call.expert(pair / TOP_K, pair % TOP_K);
        const Expert home = id < 0 ? Expert{} : call.homes[id];
        if (!home.slot && home.matrices[0]) atomicOr(&missing[id / 32], 1u << id % 32), misses = true;
        addresses[pair] = home.slot && call.round == 0 ? size_t(home.slot) : NO_SLOT;
    }
    if (!__syncthreads_or(misses)) return;

    for (int pair = t; pair < pairs; pair += HELPER_THREADS) {
        const int id = call.expert(pair / TOP_K, pair % TOP_K);
        if (id < 0 || !(missing[id / 32] >> id % 32 & 1)) continue;
        int spare = __popc(missing[id / 32] & ((1u << id % 32) - 1)) - call.round * call.spares;
        for (int i = 0; i < id / 32; i++) spare += __popc(missing[i]);
        if (spare < 0 || spare >= call.spares) continue;

        Expert job = call.homes[id];
        job.slot = call.first_spare + spare * call.spare_bytes;
        addresses[pair] = size_t(job.slot);
        call.jobs[spare] = job;  // pairs that share an expert write the same job
    }
}
