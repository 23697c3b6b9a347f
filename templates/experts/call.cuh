// The kernels' arguments. runtime/cuda/experts/arguments.py mirrors these structs.

enum Dtype { FLOAT32, FLOAT16, BFLOAT16, INT32, INT64 };

// A tensor with a row per token.
struct Tensor {
    char* data;
    int row_stride;  // in elements
    Dtype dtype;

    INLINE char* at(int token, int i) const {
        const int element_bytes = dtype == INT64 ? 8 : dtype == FLOAT16 || dtype == BFLOAT16 ? 2 : 4;
        return data + (size_t(token) * row_stride + i) * element_bytes;
    }

    // A negative one comes out huge, so one comparison checks a range.
    INLINE size_t load_integer(const char* from) const {
        const unsigned low = __ldcg((const unsigned*)from), high = dtype == INT64 ? __ldcg((const unsigned*)from + 1) : 0;
        return size_t(high) << 32 | low;
    }

    // Loading floats and converting them are apart, so that other work can go between.
    INLINE unsigned load_bits(const char* from) const {
        return dtype == FLOAT32 ? __ldcg((const unsigned*)from) : __ldcg((const unsigned short*)from);
    }

    INLINE float to_float(unsigned bits) const {
        return dtype == FLOAT16 ? half_from_bits(bits) : float_from_bits(dtype == BFLOAT16 ? bits << 16 : bits);
    }

    // Only a wait makes sure that L1 holds nothing stale.
    INLINE uint4 load_quad_bits(const char* from, bool has_waited = true) const {
        uint4 bits = {};
        if (dtype == FLOAT32) bits = has_waited ? *(const uint4*)from : __ldcg((const uint4*)from);
        else (uint2&)bits = has_waited ? *(const uint2*)from : __ldcg((const uint2*)from);
        return bits;
    }

    INLINE void to_floats(uint4 bits, float (&values)[4]) const {
        const unsigned wide[4] = {bits.x, bits.y, bits.z, bits.w}, narrow[4] = {bits.x, bits.x >> 16, bits.y, bits.y >> 16};
#pragma unroll
        for (int i = 0; i < 4; i++) values[i] = to_float(dtype == FLOAT32 ? wide[i] : narrow[i]);
    }

    INLINE void store(const char* to, float value) const {
        if (dtype == FLOAT32) *(float*)to = value;
        else *(unsigned short*)to = narrow_bits(value);
    }

    // At any alignment.
    INLINE void store_quad(const char* to, const float (&values)[4]) const {
        const int element_bytes = dtype == FLOAT32 ? 4 : 2;
        if (size_t(to) % (4 * element_bytes)) {
#pragma unroll
            for (int i = 0; i < 4; i++) store(to + i * element_bytes, values[i]);
        } else if (dtype == FLOAT32) {
            *(float4*)to = {values[0], values[1], values[2], values[3]};
        } else {
            *(uint2*)to = {narrow_bits(values[0]) | narrow_bits(values[1]) << 16, narrow_bits(values[2]) | narrow_bits(values[3]) << 16};
        }
    }

    INLINE unsigned narrow_bits(float value) const { return dtype == FLOAT16 ? half_bits(value) : bfloat_bits(value); }
};

// Each pair's slot is at first + number * step, or nowhere if its number is `count` or more. In a wholly
// resident layer the numbers are the caller's ids. Otherwise they are addresses, which `route` writes, with
// a copy of the ids after them, since a peer's lie in host memory.
struct Slots {
    Tensor numbers;
    const char* first;
    size_t step, count;

    INLINE size_t number(int k, int token = 0) const { return numbers.load_integer(numbers.at(token, k)); }
    INLINE const char* address(size_t number) const { return first + number * step; }
};

constexpr size_t NO_SLOT = ~size_t(0), CPU_SLOT = NO_SLOT - 1;
constexpr int MOST_ROWS = 8, MOST_ADMITTED = 8;  // of one step

// The tables of addresses that `route` writes, each of which some kernels then get as their `Slots`.
struct Passes {
    size_t* hits;
    size_t *gate_up, *down;  // of the misses. The CPU's part of a pair is CPU_SLOT
    int down_sums;           // and so needs the hits too
};

// Which matrices to copy into which slot.
struct Job {
    const char* matrices[3];  // gate (or else up), up and down as in the model file, in mapped host memory
    char* slot;
};

// So many jobs are for whole experts. Those after them are for down alone, or else for gate and up alone.
struct alignas(8) JobCounts {
    int whole;
    short downs, gate_ups;
};

template <int MOST> struct JobList {
    JobCounts counts;
    Job list[MOST];
};

using Jobs = JobList<EXPERTS>;

enum Turn { NO_TURN = -1, ON_CPU = -2, ELSEWHERE = -3 };  // the last for good: its home is another card

// What a card knows about one expert of one layer.
struct alignas(16) Expert {
    Job where;              // no matrices unless it is pinned, and no slot unless it is resident
    int fast, slow, prior;  // rates of use, as in formats/plans/eviction.py, but before the latest step
    short turn;             // in the call under way: its place in the queue for spare slots, or one of Turn
    unsigned short used_rows;  // those of the latest step that used it, as bits
    unsigned pairs, missed_pairs, cpu_pairs, fetches;

    INLINE bool only_cpu() const { return turn != ELSEWHERE && !where.slot && !where.matrices[0]; }
};

// Of one whole expert, as measured lately.
struct Costs {
    float link_ns, cpu_ns;
};

// What the link and the CPU were given in the latest step, in experts, and how long they took.
struct Race {
    float link_load, cpu_load;
    unsigned start_ns, link_end_ns;
    unsigned cpu_us;  // by its own clock: the card hears of its end only behind the link's loads
};

// What one step of a layer leaves to the next.
struct Cache {
    int credit;  // as in formats/plans/eviction.py, or its allowance if the plan balances
    int rows;
    Costs costs;
    Race race;
    unsigned downs;                // how many the link has carried without their gate and up
    JobList<MOST_ADMITTED> later;  // what is missing of the experts that have just become resident
};

// A request to the CPU, in mapped host memory, as runtime/cpu/experts/mailbox.py lays it out.
struct Mailbox {
    unsigned requested;
    int layer, tokens;
    alignas(128) unsigned served;
    int stopped;  // the CPU will serve no more
    int patient;  // the card may wait for as long as the CPU takes
    unsigned spent_us;  // on the request that it has served
};

struct Cpu {
    Mailbox* mailbox;  // null if the CPU takes no part in this layer
    int* ids;
    float *x, *rows, *inner;
    unsigned* requests;  // how many this card has made. A replay freezes arguments, so the count lives here
    int share;
    int balances;     // if so, the share only limits how many misses become resident
    float down_part;  // of an expert's bytes
};

// What went wrong, in mapped host memory. Each is set to a layer's number plus one.
struct Status {
    int bad_id, cpu_late;
};

// In a prompt, some pairs of one expert that are multiplied together: order[first] and those that follow.
struct alignas(16) Tile {
    const char* slot;
    int first;
    short count, expert;
};

// The tiles of resident experts run from the start of `tiles`, and those of streamed ones back from its end.
struct Prompt {
    Tile *tiles, *tiles_end;
    int* tile_counts;  // of resident experts; then for each turn in the stream, of all the turns before it
    int* order;        // the pairs, by expert
    float* gates;      // each pair's gate result, until up's is there
    int tile_pairs;    // the most in a tile; 0 if the call is no prompt
    int rounds, lot;   // each round streams a lot of so many experts
};

// A *pair* is one token with one of its routed experts, numbered token * TOP_K + k.
struct Call {
    Tensor x, ids, weights, y;
    Slots slots;
    char* inner;            // each pair's input to down
    Expert* experts;        // this layer's
    const float* biases;    // this layer's, by expert
    char* inputs;           // in a window or a prompt, x as up takes it, and then as gate does if that differs
    float* rows;            // each pair's output, unless `down` sums them
    Status* status;
    int spares, round, tokens, layer;
    const char* far_x;      // on a peer: x in host memory, which `route` copies to `x`
    const float* far_rows;  // on the primary: rows that peers wrote to host memory,
    const bool* is_far;     // and for each of this layer's experts whether its row is there; or null
    Jobs* jobs;
    char* first_spare;
    size_t spare_bytes;
    Cache* cache;                        // this layer's
    volatile unsigned char* taken_back;  // rows of its latest window, as bits, in mapped host memory
    int copies_later;                    // whether anything will do the cache's later jobs
    Passes passes;
    Cpu cpu;
    Prompt prompt;
    const float* addend;  // [tokens, HIDDEN], which is added to y; or null
    int runs_beside;      // gate_up needs nothing of the kernel before it, which has waited for all that it does need

    // Never true. Asked before a kernel's wait, it brings the fields up to `layer` into the constant cache.
    INLINE bool is_empty() const { return !ids.data || !slots.step || !tokens; }

    // The pair's expert, or -1 for an id that is out of range.
    INLINE int expert(int token, int k) const {
        const size_t id = ids.load_integer(ids.at(token, k));
        return id < EXPERTS ? int(id) : -1;
    }

    INLINE int* routed_ids() const { return (int*)slots.numbers.data + 2 * tokens * TOP_K; }

    // The same for a pair that has a slot, whose number is known.
    INLINE int expert_in(size_t number, int pair) const { return slots.first ? int(number) : __ldcg(routed_ids() + pair); }

    // A wholly resident layer has no `route` to count its pairs.
    INLINE void count_resident(int expert) const {
        if (slots.first) atomicAdd(&experts[expert].pairs, 1);
    }

    // One K-split's share of a row of a pair that has no slot.
    INLINE float without_slot(size_t number, int pair, int row, int k_split) const {
        if (slots.first || number != CPU_SLOT) return refuse();
        return k_split ? 0 : __ldcg(rows + pair * HIDDEN + row);
    }

    // Reports a bad id, and gives what stands for its row.
    INLINE float refuse() const {
        status->bad_id = layer + 1;
        return not_a_number();
    }
};
