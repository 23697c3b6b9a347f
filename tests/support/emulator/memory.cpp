// Checks every load and store of a kernel. The compiler's thread sanitiser puts a call before each, and the
// functions that it calls are at the end of this file; its own library is not used.
#include "launch.h"

namespace machine {
namespace {

constexpr size_t MOST_STATIC_BYTES = 48 << 10, MOST_DYNAMIC_BYTES = 228 << 10, GAP_BYTES = 64 << 10;
constexpr unsigned MOST_COPIES = 256;

enum Kind { READ, WRITE, ATOMIC };

alignas(1024) char dynamic[GAP_BYTES + MOST_DYNAMIC_BYTES + GAP_BYTES];
Cell static_cells[MOST_STATIC_BYTES / 16 + 2], dynamic_cells[MOST_DYNAMIC_BYTES / 16];
uintptr_t static_start, static_bytes;

const Region NOWHERE = {};
const Region* recent[256];  // by page
char* corrupted;

// A thread's copies that are under way, in a ring.
struct Copies {
    struct {
        void* target;
        const void* source;
        unsigned group;
    } ring[MOST_COPIES];
} copies[MOST_THREADS];

struct {
    unsigned started, landed, groups;
} counts[MOST_THREADS];

[[noreturn, gnu::noipa]] void stop_at(Fault::Kind fault, uintptr_t address, size_t bytes, Kind kind, const char* why = "") {
    launch->fault.address = address, launch->fault.bytes = bytes, launch->fault.is_write = kind != READ;
    stop(fault, why, bytes);
}

// A cell remembers the last write and two reads, so it can miss a race, but never reports one that is none.
template <class IsBefore, class Report> inline void note(Cell& cell, Use use, Kind kind, IsBefore is_before, Report report) {
    const auto require_order = [&](const Use& earlier) {
        if (earlier.bytes & use.bytes && !is_before(earlier)) report(earlier);
    };
    require_order(cell.write);
    if (kind != READ) require_order(cell.read), require_order(cell.other_read);
    if (kind == ATOMIC) return;
    Use& last = kind == WRITE ? cell.write : cell.read;
    if (last.when == use.when && last.who == use.who) last.bytes |= use.bytes;
    else if (kind == WRITE || is_before(last)) last = use;
    else cell.other_read = use;
}

template <class Visit> inline void for_cells(Cell* cells, size_t offset, size_t bytes, Visit visit) {
    for (; offset % 16 + bytes > 16; bytes -= 16 - offset % 16, offset += 16 - offset % 16) visit(cells[offset / 16], uint16_t(0xffff << offset % 16));
    visit(cells[offset / 16], uint16_t(((1u << bytes) - 1) << offset % 16));
}

inline void note_shared(Cell* cells, size_t offset, size_t bytes, Kind kind, unsigned thread) {
    const auto is_before = [=](const Use& use) {
        return use.when < block_met_at || use.who == thread || (use.who / WARP == thread / WARP && use.when < warp_met_at[thread / WARP]);
    };
    const auto report = [=](const Use& use) {
        stop(Fault::OTHER, "no barrier parts this %s of shared memory from thread %d's use of it", kind == READ ? "read" : "write", use.who);
    };
    for_cells(cells, offset, bytes, [&](Cell& cell, uint16_t mask) { note(cell, {barriers, uint16_t(thread), mask}, kind, is_before, report); });
}

inline bool note_if_shared(uintptr_t address, size_t bytes, Kind kind, unsigned thread) {
    const auto within = [=](size_t offset, size_t size) { return offset < size && offset + bytes <= size; };
    if (const size_t offset = address - uintptr_t(dynamic + GAP_BYTES); within(offset, launch->shared_bytes)) note_shared(dynamic_cells, offset, bytes, kind, thread);
    else if (within(address - static_start, static_bytes)) note_shared(static_cells, address - static_start / 16 * 16, bytes, kind, thread);
    else return false;
    return true;
}

[[gnu::noipa]] const Region* search(uintptr_t address) {
    const Region *low = launch->regions, *high = low + launch->region_count;
    while (low < high) {
        const Region* middle = low + (high - low) / 2;
        if (address < middle->start) high = middle;
        else if (address >= middle->end) low = middle + 1;
        else return middle;
    }
    return &NOWHERE;
}

inline void check_global(uintptr_t address, size_t bytes, Kind kind) {
    const Region*& region = recent[address >> 12 & 255];
    if (address < region->start || address >= region->end) region = search(address);
    if (region == &NOWHERE || address + bytes > region->end) {
        if (kind == READ && address >= uintptr_t(launch->kernel->image) && address + bytes <= static_start) return;
        // The next page may hold another card's memory, and then the fault is that it is out of reach.
        const uintptr_t static_page_end = (static_start + static_bytes + 4095) / 4096 * 4096;
        if (address - uintptr_t(dynamic) < sizeof dynamic || (address >= static_start && address < static_page_end))
            stop_at(Fault::OTHER, address, bytes, kind, "an access of %zu bytes overruns its shared memory");
        stop_at(Fault::OUT_OF_REACH, address, bytes, kind);
    }
    if (kind != READ && region->writes != Region::ARRIVE) {
        if (region->writes != Region::ARE_CORRUPTED) stop_at(region->writes == Region::STALL ? Fault::STALLED : Fault::OUT_OF_REACH, address, bytes, kind);
        corrupted = (char*)address;
    }
    if (!region->cells) return;
    const uint8_t* ended = current->waited ? launch->ended_at_wait : launch->ended_at_start;
    const uint32_t number = launch->number;
    const auto is_before = [=](const Use& use) { return use.when == number || !use.bytes || ended[use.when / 8] >> use.when % 8 & 1; };
    const auto report = [=](const Use& use) { launch->fault.other_launch = use.when, stop_at(Fault::UNORDERED, address, bytes, kind); };
    for_cells(region->cells, address - region->start, bytes, [&](Cell& cell, uint16_t mask) { note(cell, {number, 0, mask}, kind, is_before, report); });
}

// Most of a launch's time goes here, so there is a copy for each size that an instruction can have.
template <Kind KIND, size_t ALIGNED = 0> [[gnu::noinline, gnu::flatten]] void check(const void* pointer, const void* code, size_t bytes = ALIGNED) {
    const auto address = uintptr_t(pointer);
    current->code = code;
    if constexpr (ALIGNED) {
        bytes = ALIGNED;
        if (address % ALIGNED) stop_at(Fault::OTHER, address, bytes, KIND, "an access of %zu bytes is misaligned");
    }
    if (!note_if_shared(address, bytes, KIND, current->index)) check_global(address, bytes, KIND);
}

inline bool is_own(const void* pointer) { return uintptr_t(pointer) - uintptr_t(current->stack) < STACK_BYTES; }

template <Kind KIND> [[gnu::flatten]] void check_chunk(const void* address, unsigned thread) {
    if (uintptr_t(address) % 16) stop(Fault::OTHER, "an access of 16 bytes is misaligned");
    if (!note_if_shared(uintptr_t(address), 16, KIND, thread)) stop(Fault::OTHER, "an access of 16 bytes overruns its shared memory");
}

}  // namespace

char* dynamic_shared() { return dynamic + GAP_BYTES; }

void begin_launch() {
    static_start = uintptr_t(launch->kernel->shared), static_bytes = uintptr_t(launch->kernel->shared_end) - static_start;
    for (const Region*& region : recent) region = &NOWHERE;
    corrupted = nullptr;
}

void begin_block() {
    memset(launch->kernel->shared, POISON, static_bytes);
    memset(dynamic_shared(), POISON, launch->shared_bytes);
    memset(counts, 0, launch->threads * sizeof *counts);
}

void end_launch() {
    if (corrupted) *corrupted ^= 0x10;
}

void check_shared_read(const void* address, unsigned thread) { check_chunk<READ>(address, thread); }

void check_atomic(const void* address, size_t bytes) { check<ATOMIC>(address, __builtin_return_address(0), bytes); }

// A copy may land at any time until its wait. So it spoils its target at once, and brings the bytes at the wait.
void start_copy(void* target, const void* source) {
    check<READ, 16>(source, __builtin_return_address(0));
    check_chunk<WRITE>(target, current->index);
    memset(target, POISON, 16);
    auto& count = counts[current->index];
    if (count.started - count.landed == MOST_COPIES) stop(Fault::OTHER, "a thread has more copies under way than the emulator holds");
    copies[current->index].ring[count.started++ % MOST_COPIES] = {target, source, count.groups};
}

void commit_copies() { counts[current->index].groups++; }

void await_copies(int groups_left) {
    NOTE_CALLER();
    for (auto& count = counts[current->index]; count.landed != count.started; count.landed++) {
        const auto& copy = copies[current->index].ring[count.landed % MOST_COPIES];
        if (copy.group + groups_left >= count.groups) break;
        check_chunk<WRITE>(copy.target, current->index);
        memcpy(copy.target, copy.source, 16);
    }
}

#define HOOKS(name, kind)                                                               \
    HOOK(name, kind, 1) HOOK(name, kind, 2) HOOK(name, kind, 4) HOOK(name, kind, 8) HOOK(name, kind, 16) \
    extern "C" void __tsan_##name##_range(const void* address, size_t bytes) {          \
        if (!is_own(address)) check<kind>(address, __builtin_return_address(0), bytes); \
    }
#define HOOK(name, kind, bytes)                                                         \
    extern "C" void __tsan_##name##bytes(const void* address) {                         \
        if (!is_own(address)) check<kind, bytes>(address, __builtin_return_address(0)); \
    }
HOOKS(read, READ)
HOOKS(write, WRITE)

extern "C" void __tsan_init() {}

}  // namespace machine
