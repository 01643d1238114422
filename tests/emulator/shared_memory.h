// A block's shared memory, and the asynchronous copies into it. Bytes that a kernel may not rely on hold 0xff, which is
// NaN as BF16, F16 and F32.
#pragma once
#include <functional>

namespace emulator {

void reset_shared_memory(unsigned bytes);
// `rank` is that of a block in its cluster.
char* shared_memory_of(unsigned rank);
void poison_shared_memory(unsigned rank);
bool wrote_past_shared_memory(unsigned rank);
bool has_copies_in_flight();
// Gives what completes this thread's copies to a barrier.
std::function<void()> take_copies();

// A chunk is 16 bytes, the unit of both cp.async and ldmatrix.
void require_shared_chunk(const void* address, int line);

}  // namespace emulator
