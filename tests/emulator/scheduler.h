// Runs a kernel one block, or one cluster of blocks, at a time, with one fiber for each CUDA thread.
#pragma once
#include <functional>

#include "block.h"

namespace emulator {

constexpr unsigned MAX_THREADS = 1024, MAX_CLUSTER = 2, MAX_SHARED_BYTES = 227 << 10;

// In `forward` and `backward`, each block, warp and lane runs as far ahead of the next as barriers allow, which puts any
// two unsynchronised accesses both ways round. In `interleaved`, warps take turns at every warp operation, which shows
// two warps that use the same scratch space.
enum class Order { forward, backward, interleaved };

struct Launch {
    dim3 grid;
    unsigned threads, shared_bytes, cluster;
};

// The running thread's number within its cluster.
extern unsigned own_thread;
// Whether the cluster has such a block, and some of its threads have not ended.
bool is_running(unsigned rank);

// Throws std::runtime_error if the kernel breaks a rule.
void launch(const Launch& shape, Order order, const std::function<void()>& kernel);

void meet_warp(void (*once_for_the_warp)(), int line);
// For an operation of a warp that has to be tried again, once the others have had a turn.
void stall_warp();
// Forgets a cluster's barriers and products. Returns whether none was under way.
bool reset_hopper();
[[noreturn]] void fault(const char* what, int line);

// Hands every lane's registers to OPERATION together, and returns this lane's as it left them.
template <auto OPERATION, class Registers> const Registers& collective(const Registers& mine, int line) {
    static Registers warps[MAX_THREADS / 32][32];
    Registers& slot = warps[own_thread / 32][own_thread % 32];
    slot = mine;
    meet_warp([] { OPERATION(warps[own_thread / 32]); }, line);
    return slot;
}

}  // namespace emulator
