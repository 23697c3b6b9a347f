// What a kernel asks of the machine. It includes nothing, since a standard header takes longer to read than a kernel.
#pragma once

using size_t = decltype(sizeof 0);

#pragma GCC visibility push(default)
namespace machine {

using Words = unsigned __attribute__((vector_size(16)));  // some registers of one thread

struct Index {
    unsigned x, y, z;
};

// None of these changes while a thread lives, so the compiler may keep them.
[[gnu::const]] unsigned thread_index();
[[gnu::const]] Index block_index();
[[gnu::const]] Index block_size();
[[gnu::const]] Index grid_size();
[[gnu::const]] char* dynamic_shared();

int synchronise_block(bool vote);  // gives the number of votes
void wait_for_previous_kernel();
void let_next_kernel_start();
unsigned long long now_ns();

void synchronise_warp(unsigned mask);
unsigned shuffle(unsigned mask, unsigned value, int source_lane);
const unsigned* gather(unsigned mask, unsigned value);  // by lane, and 0 of those that take no part

enum Shape { M8N8K16_S8, M16N8K16_S8, M16N8K32_S8, M16N8K8_F16, M16N8K16_F16, M16N8K16_BF16 };
Words mma(Shape shape, Words a, Words b, Words c);
Words ldmatrix(const void* row, int matrices, bool transposed);

void start_copy(void* target, const void* source);
void commit_copies();
void await_copies(int groups_left);

void check_atomic(const void* address, size_t bytes);
void refuse(const char* why);

[[gnu::const]] unsigned permute(unsigned low, unsigned high, unsigned nibbles);

// What each compiled kernel exports.
struct Kernel {
    void (*run)(const char* const* parameters);
    const char* image;            // its code and constants start here,
    char *shared, *shared_end;    // and its static shared memory follows
    int most_threads;
    int parameter_bytes[16];      // 0 after the last
};

}  // namespace machine
#pragma GCC visibility pop
