// One launch, as the machine's parts share it. kernels.py mirrors the first four structs.
#pragma once
#include <cstdint>
#include <cstring>

#include "machine.h"

#pragma GCC visibility push(hidden)
namespace machine {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = (128 << 10) + 320;  // the odd part spreads the cache's sets
constexpr unsigned char POISON = 0xfb;

// Someone's use of some of 16 bytes. In shared memory `who` is a thread, and `when` counts barriers. In a
// device's memory `when` is the number of a launch.
struct Use {
    uint32_t when;
    uint16_t who, bytes;
};

struct Cell {
    Use write, read, other_read;
};

// Memory that the kernel can reach.
struct Region {
    enum Writes : int64_t { ARRIVE, ARE_REFUSED, STALL, ARE_CORRUPTED };
    uintptr_t start, end;
    Cell* cells;  // null where the order of uses is not checked
    Writes writes;
};

struct Fault {
    enum Kind : int64_t { NONE, OUT_OF_REACH, STALLED, UNORDERED, OTHER };
    Kind kind;
    uintptr_t address, bytes, is_write;
    uintptr_t code;  // from the start of the kernel's library
    uint64_t other_launch;
    Index block;
    unsigned thread;
    char why[160];
};

struct Launch {
    const Kernel* kernel;
    const char* const* parameters;
    const Region* regions;  // by address
    uint64_t region_count;
    // As sets of bits, the launches that have ended when this one starts, and when its wait for the previous ends.
    const uint8_t *ended_at_start, *ended_at_wait;
    double clock_rate;
    Index grid;
    unsigned threads, shared_bytes, number, threads_backwards, blocks_backwards;
    // What it reports.
    unsigned waited_before_next;  // some block waited for the previous kernel before it let the next start
    Fault fault;
};

struct Thread {
    unsigned index;
    bool waited;       // for the previous kernel
    char* stack;       // its lowest address
    const void* code;  // where the kernel last called the machine
    void *start[5], *resume[5];
};

inline Launch* launch;
inline Thread* current;

// The count of barriers passed so far, and what it was after the block's and each warp's last.
inline uint32_t barriers = 1, block_met_at, warp_met_at[MOST_THREADS / WARP];

#define NOTE_CALLER() (machine::current->code = __builtin_return_address(0))

// threads.cpp
[[noreturn, gnu::cold]] void stop(Fault::Kind kind, const char* why = "", ...);
// Waits for the mask's lanes. The last to come calls `finish` for all, with the warp's first thread and those lanes.
void meet(unsigned mask, void (*finish)(unsigned first, unsigned lanes));

// memory.cpp
void begin_launch(), begin_block(), end_launch();
void check_shared_read(const void* chunk, unsigned thread);

}  // namespace machine
#pragma GCC visibility pop
