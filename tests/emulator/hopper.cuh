// The host twin of cuda/hopper.cuh.
#pragma once
#include "hw.cuh"

#define __grid_constant__
#define __cluster_dims__(...)
#define LINE int line = __builtin_LINE()

using emulator::TensorMap;

DEV u32 shared_address(const void* pointer) { return (const char*)pointer - emulator::shared_memory; }
DEV char* shared_pointer(u32 address) { return emulator::shared_memory + address; }
DEV void meet_cluster() { emulator::meet_cluster(); }
// A GPU ignores a wrong address here. It would still be a mistake.
DEV void prefetch(const void* global) { *(const volatile char*)global; }
DEV void store_if(bool wanted, void* global, const float (&words)[4]) {
    struct alignas(16) Chunk { float words[4]; };
    if (wanted) *(Chunk*)global = {words[0], words[1], words[2], words[3]};
}
DEV void stmatrix(u32 row, const u32 (&r)[4], LINE) { emulator::stmatrix(r, shared_pointer(row), line); }
DEV u32 kept(u32 value) { return value; }
DEV u32 larger_bf16s(u32 a, u32 b) {
    const auto half = [&](int shift) {
        const u32 larger = max(a >> shift & 0x7fff, b >> shift & 0x7fff);
        return (larger > 0x7f80 ? 0x7fff : larger | (a ^ b) >> shift & 0x8000) << shift;
    };
    return half(0) | half(16);
}
DEV void fence_async_proxy() {}

DEV void init_barrier(u32 barrier, u32 count, LINE) { emulator::init_barrier(barrier, count, line); }
DEV void arrive_in_block(u32 barrier, u32 rank, LINE) { emulator::arrive(rank, barrier, 0, line); }
DEV void arrive_announcing(u32 barrier, u32 bytes, LINE) { emulator::arrive(emulator::own_rank(), barrier, bytes, line); }
DEV void arrive_after_copies(u32 barrier, LINE) { emulator::arrive_after_copies(barrier, line); }
DEV void wait_for_phase(u32 barrier, u32 parity, LINE) { emulator::wait_for_phase(barrier, parity, line); }
DEV void copy_box(u32 to, const TensorMap& map, int column, int row, u32 barrier, LINE) {
    emulator::copy_box(emulator::own_rank(), to, map, column, row, barrier, line);
}
DEV void copy_box_to_both(u32 to, const TensorMap& map, int column, int row, u32 barrier, LINE) {
    for (u32 rank = 0; rank < 2; rank++) emulator::copy_box(rank, to, map, column, row, barrier, line);
}

template <int COUNT> void release_registers(LINE) { emulator::meet_warp(line); }
template <int COUNT> void claim_registers(LINE) { emulator::meet_warp(line); }

DEV void begin_products(LINE) { emulator::meet_warp(line); }
DEV void multiply_async(float (&d)[128], u64 left, u64 right, int accumulate, LINE) {
    emulator::start_product(d, left, right, accumulate, line);
}
DEV void commit_products(LINE) { emulator::wait_for_products(true, line); }
DEV void finish_products(float (&)[128], LINE) { emulator::wait_for_products(false, line); }

#undef LINE
