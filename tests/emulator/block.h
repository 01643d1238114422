// What a kernel sees of the emulator: its indices, barriers, warp-wide instructions and shared memory.
// Every kernel includes this, so it includes nothing: the standard headers would triple the time that g++ takes.
#pragma once

struct dim3 { unsigned x, y, z; };
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// `line` is the caller's: threads that wait on different lines have diverged.
void meet_block(int line);
void meet_warp(int line);
void meet_cluster();
// The block's number within its cluster.
unsigned own_rank();

// Returns what `source` has sent.
unsigned long long shuffle(unsigned long long sent, unsigned source, int line);
unsigned ballot(bool vote, int line);

enum class Operand { bf16, f16, tf32 };
void mma(Operand operand, float* sums, const unsigned (&registers)[6], int line);
void ldmatrix(unsigned (&registers)[4], const void* row, bool transposed, int line);
void stmatrix(const unsigned (&registers)[4], void* row, int line);

extern char* shared_memory;
void start_copy(void* to, const void* from, int line);
void commit_copies();
void finish_copies(unsigned groups_left_pending, int line);

struct TensorMap {
    const unsigned short* values;
    unsigned long long columns, rows, pitch, box_rows, unused[11];
};

// Barriers and the targets of boxes are offsets into the shared memory of this block, or of the one with that rank.
void init_barrier(unsigned barrier, unsigned count, int line);
void arrive(unsigned rank, unsigned barrier, unsigned announced_bytes, int line);
void arrive_after_copies(unsigned barrier, int line);
void wait_for_phase(unsigned barrier, unsigned parity, int line);
void copy_box(unsigned rank, unsigned to, const TensorMap& map, int column, int row, unsigned barrier, int line);
void start_product(float* sums, unsigned long long left, unsigned long long right, bool accumulate, int line);
// With `commit`, it closes a group and leaves that one running.
void wait_for_products(bool commit, int line);

unsigned short round_to_bf16(float value);
unsigned short round_to_f16(float value);
float widen_f16(unsigned short bits);

struct Parameter {
    unsigned size;
    bool is_pointer;
};

// What a compiled kernel exports.
struct Entry {
    void (*call)(void** arguments);
    const Parameter* parameters;
    unsigned parameter_count, threads, cluster;
};

}  // namespace emulator
