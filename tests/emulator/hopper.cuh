// The host twin of cuda/hopper.cuh.
#pragma once
#include "hw.cuh"

#define __grid_constant__
#define LINE int line = __builtin_LINE()

using emulator::TensorMap;

DEV u32 shared_address(const void* pointer) { return (const char*)pointer - emulator::shared_memory; }
DEV void fence_async_proxy() {}

DEV void init_barrier(u32 barrier, u32 count, LINE) { emulator::init_barrier(barrier, count, line); }
DEV void arrive(u32 barrier, LINE) { emulator::arrive(barrier, 0, line); }
DEV void arrive_announcing(u32 barrier, u32 bytes, LINE) { emulator::arrive(barrier, bytes, line); }
DEV void arrive_after_copies(u32 barrier, LINE) { emulator::arrive_after_copies(barrier, line); }
DEV void wait_for_phase(u32 barrier, u32 parity, LINE) { emulator::wait_for_phase(barrier, parity, line); }
DEV void copy_box(u32 to, const TensorMap& map, int column, int row, u32 barrier, LINE) {
    emulator::copy_box(to, map, column, row, barrier, line);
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
