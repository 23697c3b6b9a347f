// CUDA's threads on one of the host's. Blocks run one after another. Each thread of a block has its own stack, and
// runs until it must wait. A warp goes on for as long as it can, so warps get as far apart as barriers let them.
#include <time.h>
#include <ucontext.h>

#include <cstdarg>
#include <cstdio>

#include "launch.h"

namespace machine {
namespace {

struct Warp {
    unsigned live, waiting, masks[WARP];
    void (*finishes[WARP])(unsigned, unsigned);
};

Thread threads[MOST_THREADS], host;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
unsigned made;  // threads, which serve every later launch too

Index block;
Warp warps[MOST_THREADS / WARP];
Thread* ready[MOST_THREADS];  // the last runs next
unsigned ready_count, live, at_barrier, votes, last_votes;
bool next_kernel_let;

// swapcontext makes a system call, and a launch switches millions of times.
[[noreturn, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noipa]] void switch_to(Thread* next) {
    Thread* const self = current;
    current = next;
#ifdef __x86_64__
    // As below, but with no call that never returns, after which the processor mispredicts every return.
    void **from = self->resume, **to = next->resume;
    asm volatile("lea 1f(%%rip), %%rcx; mov %%rbp, (%0); mov %%rcx, 8(%0); mov %%rsp, 16(%0)\n"
                 "mov (%1), %%rbp; mov 16(%1), %%rsp; jmp *8(%1); 1:"
                 : "+D"(from), "+S"(to) : : "rbx", "rcx", "r12", "r13", "r14", "r15", "cc", "memory");
#else
    if (!__builtin_setjmp(self->resume)) jump(next->resume);
#endif
}

Thread* next_ready() {
    if (ready_count) return ready[--ready_count];
    if (live) stop(Fault::OTHER, "threads wait for each other at different barriers");
    return &host;
}

void make_ready(unsigned first, unsigned lanes) {
    while (lanes) {
        const int lane = launch->threads_backwards ? __builtin_ctz(lanes) : 31 - __builtin_clz(lanes);
        ready[ready_count++] = &threads[first + lane];
        lanes ^= 1u << lane;
    }
}

void release_block() {
    block_met_at = ++barriers;
    last_votes = votes, votes = at_barrier = 0;
    bool waited = false;
    for (unsigned i = 0; i < launch->threads; i++) waited |= threads[i].waited;
    for (unsigned i = 0; i < launch->threads; i++) threads[i].waited = waited;
    const unsigned count = (launch->threads + WARP - 1) / WARP;
    for (unsigned i = 0; i < count; i++) {
        const unsigned warp = launch->threads_backwards ? i : count - 1 - i;
        make_ready(warp * WARP, warps[warp].live);
    }
}

void release_lanes_if_all_came(unsigned thread) {
    Warp& warp = warps[thread / WARP];
    const unsigned mask = warp.masks[thread % WARP], lanes = mask & warp.live, first = thread / WARP * WARP;
    if (lanes & ~warp.waiting) return;
    const auto finish = warp.finishes[thread % WARP];
    unsigned alike = 0;
    for (int lane = 0; lane < WARP; lane++) alike |= unsigned(warp.finishes[lane] == finish & warp.masks[lane] == mask) << lane;
    if (lanes & ~alike) stop(Fault::OTHER, "the lanes of a warp meet in different instructions");
    finish(first, lanes);
    warp.waiting &= ~lanes;
    make_ready(first, lanes);
}

// A thread that has ended is waited for no longer.
void end_thread() {
    const unsigned index = current->index;
    Warp& warp = warps[index / WARP];
    warp.live ^= 1u << index % WARP;
    for (int lane = 0; lane < WARP && warp.waiting; lane++)
        if (warp.waiting >> lane & 1) release_lanes_if_all_came(index / WARP * WARP + lane);
    if (--live && at_barrier == live) release_block();
}

void thread_main() {
    if (!__builtin_setjmp(current->start)) jump(host.resume);
    launch->kernel->run(launch->parameters);
    end_thread();
    jump((current = next_ready())->resume);
}

[[gnu::noipa]] void make_thread(unsigned index) {
    current = &threads[index];
    current->index = index, current->stack = stacks[index];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stacks[index], .ss_size = STACK_BYTES};
    makecontext(&context, thread_main, 0);
    if (!__builtin_setjmp(host.resume)) setcontext(&context);
}

void run_block() {
    begin_block();
    live = launch->threads, ready_count = 0, next_kernel_let = false;
    for (unsigned i = 0; i < live; i++) memcpy(threads[i].resume, threads[i].start, sizeof host.start), threads[i].waited = false;
    for (unsigned i = 0; i < live; i += WARP) warps[i / WARP].live = live - i < WARP ? (1u << (live - i)) - 1 : ~0u, warps[i / WARP].waiting = 0;
    release_block();
    current = &host;
    switch_to(next_ready());
    if (!next_kernel_let)
        for (unsigned i = 0; i < launch->threads; i++) launch->waited_before_next |= threads[i].waited;
}

}  // namespace

void stop(Fault::Kind kind, const char* why, ...) {
    Fault& fault = launch->fault;
    fault.kind = kind, fault.block = block, fault.thread = current->index;
    fault.code = (const char*)current->code - launch->kernel->image;
    va_list values;
    va_start(values, why);
    vsnprintf(fault.why, sizeof fault.why, why, values);
    va_end(values);
    current = &host;
    jump(host.resume);
}

void refuse(const char* why) {
    NOTE_CALLER();
    stop(Fault::OTHER, "%s", why);
}

unsigned thread_index() { return current->index; }
Index block_index() { return block; }
Index block_size() { return {launch->threads, 1, 1}; }
Index grid_size() { return launch->grid; }

int synchronise_block(bool vote) {
    NOTE_CALLER();
    votes += vote;
    if (++at_barrier == live) release_block();
    switch_to(next_ready());
    return last_votes;
}

void meet(unsigned mask, void (*finish)(unsigned, unsigned)) {
    const unsigned index = current->index, lane = index % WARP;
    if (!(mask >> lane & 1)) stop(Fault::OTHER, "a lane is not in its own mask");
    Warp& warp = warps[index / WARP];
    warp.waiting |= 1u << lane, warp.masks[lane] = mask, warp.finishes[lane] = finish;
    if (!(mask & warp.live & ~warp.waiting)) release_lanes_if_all_came(index);
    switch_to(next_ready());
}

void wait_for_previous_kernel() { current->waited = true; }

// The first thread that says so speaks for its block.
void let_next_kernel_start() {
    if (!next_kernel_let) launch->waited_before_next |= current->waited;
    next_kernel_let = true;
}

// Only a thread that spins asks for the time, and what it waits for needs this core.
unsigned long long now_ns() {
    timespec time = {0, 20'000};
    nanosleep(&time, nullptr);
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (time.tv_sec * 1e9 + time.tv_nsec) * launch->clock_rate;
}

extern "C" [[gnu::visibility("default")]] void run_launch(Launch* wanted) {
    launch = wanted;
    for (; made < launch->threads; made++) make_thread(made);
    begin_launch();
    const auto [x, y, z] = launch->grid;
    const uint64_t count = uint64_t(x) * y * z;
    for (uint64_t i = 0; i < count && !launch->fault.kind; i++) {
        const uint64_t n = launch->blocks_backwards ? count - 1 - i : i;
        block = {unsigned(n % x), unsigned(n / x % y), unsigned(n / x / y)};
        run_block();
    }
    end_launch();
}

}  // namespace machine
