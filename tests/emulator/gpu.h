// The emulated GPUs, as the driver and cuBLASLt share them.
//
// Work on a stream is done as late as CUDA allows: when something waits for it. A missing wait thus gives stale bytes,
// and memory that is freed too early gives an error. The first broken rule is printed, and fails every later call.
#pragma once
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

namespace emulator {

// Its address is its context.
struct Gpu {
    int architecture;
    size_t used_bytes = 0;
};

struct Stream {
    Gpu* gpu;
    std::deque<std::function<void()>> pending;
    size_t done = 0;
    bool has_kernels = false;

    void run_until(size_t count);
    size_t submitted() const { return done + pending.size(); }
};

inline void require(bool holds, const char* rule) {
    if (!holds) throw std::runtime_error(rule);
}

// The GPU whose context is bound to this thread.
Gpu& current_gpu();
// A live stream of the current context.
Stream& stream_of(void* handle);
void require_device_memory(const Gpu& gpu, uintptr_t address, size_t bytes);

// Runs one call of the interface, alone. Returns 0, or `failure` if a rule is or has been broken.
int guarded(const char* name, int failure, const std::function<void()>& body);

}  // namespace emulator
