// Route: gives each pair the address of its expert's slot, and asks `fill` for the experts that are missing.
// These take the spare slots in order of id. When there are more of them than spares, a call goes in rounds:
// round r serves the r-th lot of missing experts, and round 0 the resident ones too. One block runs it.

KERNEL(HELPER_THREADS) route(Call call) {
    __shared__ unsigned missing[ceil_div(EXPERTS, 32)];
    const int pairs = call.tokens * TOP_K;
    size_t* addresses = (size_t*)call.slots.numbers.data;
    for (int i = threadIdx.x; i < ceil_div(EXPERTS, 32); i += HELPER_THREADS) missing[i] = 0;
    for (int i = threadIdx.x; i < call.spares; i += HELPER_THREADS) call.jobs[i].slot = nullptr;
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += HELPER_THREADS) {
        const int id = call.expert(pair / TOP_K, pair % TOP_K);
        const char* slot = id < 0 ? nullptr : call.homes[id].slot;
        if (id >= 0 && !slot) atomicOr(&missing[id / 32], 1u << id % 32);
        addresses[pair] = slot && call.round == 0 ? size_t(slot) : NO_SLOT;
    }
    __syncthreads();

    for (int pair = threadIdx.x; pair < pairs; pair += HELPER_THREADS) {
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
