#include "shared_memory.h"

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "scheduler.h"

namespace emulator {

char* shared_memory;

namespace {

constexpr unsigned GUARD_BYTES = 4096;
alignas(1024) char memories[MAX_CLUSTER][MAX_SHARED_BYTES + GUARD_BYTES];

struct Copy {
    char* destination;
    const void* source;
    unsigned group;
};

struct CopyQueue {
    std::vector<Copy> in_flight;
    unsigned open_group;
};

CopyQueue queues[MAX_THREADS];
unsigned shared_bytes;

void poison(char* bytes, size_t count) { memset(bytes, 0xff, count); }
bool is_poison(const char* bytes, size_t count) { return bytes[0] == '\xff' && !memcmp(bytes, bytes + 1, count - 1); }

}  // namespace

void reset_shared_memory(unsigned bytes) {
    shared_bytes = bytes;
    for (CopyQueue& queue : queues) queue.in_flight.clear(), queue.open_group = 0;
}
char* shared_memory_of(unsigned rank) { return memories[rank]; }
void poison_shared_memory(unsigned rank) { poison(memories[rank], shared_bytes + GUARD_BYTES); }
bool wrote_past_shared_memory(unsigned rank) { return !is_poison(memories[rank] + shared_bytes, GUARD_BYTES); }
bool has_copies_in_flight() { return !queues[own_thread].in_flight.empty(); }

void require_shared_chunk(const void* address, int line) {
    const ptrdiff_t offset = (const char*)address - shared_memory;
    if (offset % 16) fault("misaligned shared address", line);
    if (offset < 0 || offset + 16 > shared_bytes) fault("shared address out of range", line);
}

// A real copy lands at any time up to its wait. Destroying the old bytes now and delivering the new
// ones at the wait is the worst of both: a late reader and an early reader each get NaN.
void start_copy(void* to, const void* source, int line) {
    require_shared_chunk(to, line);
    if ((uintptr_t)source % 16) fault("misaligned global address", line);
    CopyQueue& queue = queues[own_thread];
    queue.in_flight.push_back({(char*)to, source, queue.open_group});
    poison(queue.in_flight.back().destination, 16);
}

std::function<void()> take_copies() {
    return [copies = std::exchange(queues[own_thread].in_flight, {})] {
        for (const Copy& copy : copies) memcpy(copy.destination, copy.source, 16);
    };
}

void commit_copies() { queues[own_thread].open_group++; }

void finish_copies(unsigned groups_left_pending, int line) {
    auto& [copies, open_group] = queues[own_thread];
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + groups_left_pending < open_group; ++copy) {
        if (!is_poison(copy->destination, 16)) fault("shared memory written under a cp.async", line);
        memcpy(copy->destination, copy->source, 16);
    }
    copies.erase(copies.begin(), copy);
}

}  // namespace emulator
