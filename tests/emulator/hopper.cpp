// Hopper's barriers in shared memory, copies of boxes, and `wgmma`, after the PTX ISA.
//
// Everything happens as late as it may: a copy lands when its barrier is waited for, and a product when its group is. A
// product keeps its operands from its start, and they must be the same at its end.
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "scheduler.h"
#include "shared_memory.h"

namespace emulator {
namespace {

// The 128-byte swizzle: bits 7 to 9 of an address flip its bits 4 to 6.
char* swizzled(unsigned rank, unsigned address) { return shared_memory_of(rank) + (address ^ (address >> 7 & 7) << 4); }

struct Barrier {
    unsigned count, missing, phase = 0;
    long bytes = 0;
    std::vector<std::function<void()>> on_the_way;

    void receive(unsigned arrivals, long announced) {
        if (arrivals > missing) throw std::runtime_error("more arrivals than a barrier counts");
        missing -= arrivals, bytes += announced;
        if (!missing && !bytes) missing = count, phase++;
    }
};

// By rank and address.
std::map<std::pair<unsigned, unsigned>, Barrier> barriers;

Barrier& barrier_at(unsigned rank, unsigned address, int line) {
    if (!is_running(rank)) fault("the barrier's block has ended", line);
    const auto found = barriers.find({rank, address});
    if (found == barriers.end()) fault("a barrier was not initialised", line);
    return found->second;
}

struct WaitRegisters {
    Barrier* barrier;
    unsigned parity;
    bool over;
};

void try_waiting(WaitRegisters (&lanes)[32]) {
    for (auto& lane : lanes) {
        for (auto& land : std::exchange(lane.barrier->on_the_way, {})) land();
        lane.over = lane.barrier->phase % 2 != lane.parity;
    }
    if (!lanes[0].over) stall_warp();
}

// A warp's 16 rows of the left operand, then the 256 of the right.
using Operands = std::array<std::array<uint16_t, 16>, 16 + 256>;

struct ProductRegisters {
    float* sums;
    uint64_t left, right;
    bool accumulate;
};

struct Started {
    std::array<ProductRegisters, 32> lanes;
    Operands operands;
    unsigned group;
};

struct ProductQueue {
    std::deque<Started> started;
    unsigned open_group;
} product_queues[MAX_THREADS / 32];

// Bits 0 to 13 of a descriptor are the address, 32 to 45 the distance from 8 rows to the next, and 62 and 63 the swizzle.
Operands read_operands(const ProductRegisters& registers) {
    Operands operands;
    for (unsigned i = 0; i < operands.size(); i++) {
        const uint64_t descriptor = i < 16 ? registers.left : registers.right;
        const unsigned row = i < 16 ? threadIdx.x / 32 % 4 * 16 + i : i - 16, start = (descriptor & 0x3fff) << 4;
        if (descriptor >> 62 != 1 || start % 1024 > 96) throw std::runtime_error("only aligned 128-byte swizzles are emulated");
        const unsigned address = start + row / 8 * ((descriptor >> 32 & 0x3fff) << 4) + row % 8 * 128;
        for (int half = 0; half < 2; half++) memcpy(&operands[i][8 * half], swizzled(own_rank(), address + 16 * half), 16);
    }
    return operands;
}

void start_for_warp(ProductRegisters (&lanes)[32]) {
    ProductQueue& queue = product_queues[own_thread / 32];
    queue.started.push_back({std::to_array(lanes), read_operands(lanes[0]), queue.open_group});
}

void finish_product(const Started& product) {
    if (read_operands(product.lanes[0]) != product.operands) throw std::runtime_error("operands changed under a wgmma");
    const auto value = [&](int row, int k) { return std::bit_cast<float>((uint32_t)product.operands[row][k] << 16); };
    // Register 4j + 2h + c of a lane is row lane / 4 + 8h, column 8j + 2 (lane % 4) + c.
    const auto each_sum = [&](auto visit) {
        for (int lane = 0; lane < 32; lane++)
            for (int i = 0; i < 128; i++) visit(product.lanes[lane].sums[i], lane / 4 + i / 2 % 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
    };
    float right[16][256], sums[16][256] = {};
    for (int column = 0; column < 256; column++)
        for (int k = 0; k < 16; k++) right[k][column] = value(16 + column, k);
    if (product.lanes[0].accumulate) each_sum([&](float& sum, int row, int column) { sums[row][column] = sum; });
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 256; column++) sums[row][column] += value(row, k) * right[k][column];
    each_sum([&](float& sum, int row, int column) { sum = sums[row][column]; });
}

void wait_for_warp(bool (&commits)[32]) {
    auto& [started, open_group] = product_queues[own_thread / 32];
    open_group += commits[0];
    for (; !started.empty() && started.front().group + commits[0] < open_group; started.pop_front()) finish_product(started.front());
}

}  // namespace

bool reset_hopper() {
    bool idle = true;
    for (auto& [address, barrier] : std::exchange(barriers, {})) idle &= barrier.on_the_way.empty();
    for (ProductQueue& queue : product_queues) idle &= queue.started.empty(), queue.started.clear();
    return idle;
}

void init_barrier(unsigned address, unsigned count, int line) {
    if (address % 8) fault("misaligned barrier", line);
    require_shared_chunk(shared_memory + address / 16 * 16, line);
    barriers[{own_rank(), address}] = {count, count};
}

void arrive(unsigned rank, unsigned address, unsigned bytes, int line) {
    Barrier& barrier = barrier_at(rank, address, line);
    if (!barrier.missing) fault("more arrivals than a barrier counts", line);
    barrier.receive(1, bytes);
}

void arrive_after_copies(unsigned address, int line) {
    Barrier& barrier = barrier_at(own_rank(), address, line);
    barrier.on_the_way.push_back([&barrier, land = take_copies()] { land(), barrier.receive(1, 0); });
}

void wait_for_phase(unsigned address, unsigned parity, int line) {
    while (!collective<try_waiting>(WaitRegisters{&barrier_at(own_rank(), address, line), parity, false}, line).over) {}
}

void copy_box(unsigned rank, unsigned to, const TensorMap& map, int column, int row, unsigned address, int line) {
    const unsigned bytes = map.box_rows * 128;
    if (to % 1024 || column < 0 || row < 0) fault("misplaced box", line);
    require_shared_chunk(shared_memory + to + bytes - 16, line);
    Barrier& barrier = barrier_at(rank, address, line);
    memset(shared_memory_of(rank) + to, 0xff, bytes);
    barrier.on_the_way.push_back([=, &barrier] {
        for (unsigned y = 0; y < map.box_rows; y++)
            for (unsigned x = 0; x < 64; x++) {
                const bool inside = row + y < map.rows && column + x < map.columns;
                *(uint16_t*)swizzled(rank, to + 128 * y + 2 * x) = inside ? map.values[(row + y) * map.pitch + column + x] : 0;
            }
        barrier.receive(0, -(long)bytes);
    });
}

void start_product(float* sums, unsigned long long left, unsigned long long right, bool accumulate, int line) {
    collective<start_for_warp>(ProductRegisters{sums, left, right, accumulate}, line);
}

void wait_for_products(bool commit, int line) { collective<wait_for_warp>(commit, line); }

}  // namespace emulator
