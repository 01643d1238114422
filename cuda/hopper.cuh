// The inline PTX that only sm_90a has: clusters, barriers in shared memory, copies of boxes, and products by four warps.
// The emulator replaces this file with tests/emulator/hopper.cuh: whatever is added here must be added there.
#pragma once
#include "hw.cuh"

// What cuTensorMapEncodeTiled makes. A kernel takes it as a `const __grid_constant__` parameter.
struct __align__(64) TensorMap { u64 opaque[16]; };

DEV u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }
DEV char* shared_pointer(u32 address) { return (char*)__cvta_shared_to_generic(address); }

// A barrier for all threads of a cluster's blocks, wherever in the code each of them calls it.
DEV void meet_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEV void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Stores 16 bytes at once and without a branch. Given an `if`, the compiler does neither.
DEV void store_if(bool wanted, void* global, const float (&words)[4]) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.f32 [%1], {%2,%3,%4,%5}; }" ::"r"((int)wanted), "l"(global),
                 "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3])
                 : "memory");
}

// The reverse of `ldmatrix`.
DEV void stmatrix(u32 row, const u32 (&r)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(row), "r"(r[0]), "r"(r[1]),
                 "r"(r[2]), "r"(r[3])
                 : "memory");
}

// Hides where a value came from, so that the compiler keeps it in a register and does not compute it again at each use.
DEV u32 kept(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}

// In each half of two pairs of BF16, the larger magnitude with any sign, or NaN if either is.
DEV u32 larger_bf16s(u32 a, u32 b) {
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

// Makes what this thread has seen of shared memory visible to boxes' copies and to `multiply_async`.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A phase of a barrier ends when `count` arrivals, and all bytes that they announced, have come.
DEV void init_barrier(u32 barrier, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
}
// `rank` is that of a block in this cluster.
DEV void arrive_in_block(u32 barrier, u32 rank) {
    asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank)
                 : "memory");
}
DEV void arrive_announcing(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Arrives once this thread's `copy_async`s are complete.
DEV void arrive_after_copies(u32 barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
// Waits for the end of the phase of this parity; on a fresh barrier, 1 has ended. It traps after 2^36 cycles, so that a
// fault is an error and not a hung GPU, while a GPU that is shared with other processes has time to come back.
DEV void wait_for_phase(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred p; .reg .u64 limit, now;\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
                 "mov.u64 limit, %%clock64; add.u64 limit, limit, 0x1000000000;\n"
                 "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @p bra DONE;\n"
                 "mov.u64 now, %%clock64; setp.lt.u64 p, now, limit; @p bra AGAIN;\n"
                 "trap;\n"
                 "DONE: }" ::"r"(barrier), "r"(parity)
                 : "memory");
}

constexpr u64 EVICT_NORMAL = 0x1000000000000000ull;

// Starts to copy the map's box at this corner into a tile. Its bytes count towards the barrier.
DEV void copy_box(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "l"(EVICT_NORMAL)
                 : "memory");
}
// The same for both blocks of a cluster, each with its own tile and barrier at these addresses.
DEV void copy_box_to_both(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
                 " [%0], [%1, {%2, %3}], [%4], %5, %6;" ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((u16)3),
                 "l"(EVICT_NORMAL)
                 : "memory");
}

// Four warps give up or take registers, until each thread has COUNT.
template <int COUNT> DEV void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

#define SUMS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define ALL_SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48), SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
#define TEN(p) "%" #p "0,%" #p "1,%" #p "2,%" #p "3,%" #p "4,%" #p "5,%" #p "6,%" #p "7,%" #p "8,%" #p "9,"

DEV void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
// Four warps start `d (+)= left · rightᵀ` on BF16 tiles of 64 x 16 and 256 x 16, named by descriptors. Each warp gets 16
// rows, as sixteen `Sums` side by side.
DEV void multiply_async(float (&d)[128], u64 left, u64 right, int accumulate) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
                 "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, p, 1, 1, 0, 0; }"
                 : ALL_SUMS
                 : "l"(left), "l"(right), "r"(accumulate));
}
// Makes a group of the products started since the last one, and waits for all earlier groups.
DEV void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}
// Waits for all groups. Naming the sums keeps the compiler from reading them earlier.
DEV void finish_products(float (&d)[128]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    asm volatile("" : ALL_SUMS::"memory");
}

#undef TEN
#undef ALL_SUMS
#undef SUMS_16
#undef SUMS_4
