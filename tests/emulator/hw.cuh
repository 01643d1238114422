// The host twin of cuda/hw.cuh, and of what NVRTC provides without a header.
#pragma once
#include "block.h"

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEV inline
#define KERNEL static void
#define UNROLL
#define __launch_bounds__(...)
#define LINE int line = __builtin_LINE()

extern "C" float expf(float), exp2f(float), log1pf(float), tanhf(float), sqrtf(float), fabsf(float), floorf(float),
    roundf(float), fmaxf(float, float), fminf(float, float), fmaf(float, float, float);
DEV float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }
DEV float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
DEV u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
DEV int __popc(u32 bits) { return __builtin_popcount(bits); }

// One thread runs at a time.
template <class T> void atomicMax(T* to, T value) { *to = max(*to, value); }
DEV u32 atomicAdd(u32* to, u32 value) { return (*to += value) - value; }

DEV void __syncthreads(LINE) { emulator::meet_block(line); }
DEV void __syncwarp(LINE) { emulator::meet_warp(line); }

// Only whole warps are emulated.
struct FullMask {
    FullMask(u32 mask) { if (mask != ~0u) __builtin_trap(); }
};
DEV u32 __ballot_sync(FullMask, bool vote, LINE) { return emulator::ballot(vote, line); }
template <class T> T __shfl_sync(FullMask, T value, u32 source, LINE) {
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(bits, source, line);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T> T __shfl_xor_sync(u32 mask, T value, u32 bits, LINE) { return __shfl_sync(mask, value, threadIdx.x ^ bits, line); }
template <class T> T __shfl_up_sync(u32 mask, T value, u32 step, LINE) {
    return __shfl_sync(mask, value, threadIdx.x % 32 < step ? threadIdx.x : threadIdx.x - step, line);
}

DEV char* shared_memory() { return emulator::shared_memory; }

DEV u32 pack_bf16(float low, float high) { return emulator::round_to_bf16(low) | (u32)emulator::round_to_bf16(high) << 16; }
DEV u32 pack_f16(float low, float high) { return emulator::round_to_f16(low) | (u32)emulator::round_to_f16(high) << 16; }
DEV float f16_to_f32(u16 bits) { return emulator::widen_f16(bits); }
DEV u32 round_to_tf32(float value) { return (value == value ? __float_as_uint(value) + 0x1000 : 0x7fffffff) & 0xffffe000u; }
DEV float max_or_nan(float a, float b) { return a != a || b != b ? __uint_as_float(0x7fffffff) : max(a, b); }
DEV float flush_subnormal(float x) { return fabsf(x) < 0x1p-126f ? x * 0.0f : x; }
DEV float fast_exp2(float x) { return flush_subnormal(exp2f(x)); }
DEV float fast_reciprocal(float x) { return flush_subnormal(1 / flush_subnormal(x)); }

DEV void copy_async(void* to, const void* from, LINE) { emulator::start_copy(to, from, line); }
DEV void commit_copies() { emulator::commit_copies(); }
template <int PENDING> void wait_for_copies(LINE) {
    static_assert(PENDING >= 0);
    emulator::finish_copies(PENDING, line);
}
DEV void ldmatrix(u32 (&r)[4], const void* row, LINE) { emulator::ldmatrix(r, row, false, line); }
DEV void ldmatrix_transposed(u32 (&r)[4], const void* row, LINE) { emulator::ldmatrix(r, row, true, line); }

#define MMA(type)                                                                              \
    DEV void mma_##type(float* d, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1, LINE) {      \
        emulator::mma(emulator::Operand::type, d, {a0, a1, a2, a3, b0, b1}, line);             \
    }
MMA(bf16)
MMA(f16)
MMA(tf32)
#undef MMA
#undef LINE

namespace emulator {

template <class T> constexpr bool IS_POINTER = false;
template <class T> constexpr bool IS_POINTER<T*> = true;

template <auto FUNCTION, class... Parameters> struct Caller {
    static constexpr Parameter PARAMETERS[] = {{sizeof(Parameters), IS_POINTER<Parameters>}...};

    template <unsigned... INDEX> static void call(void** arguments) { FUNCTION(*(Parameters*)arguments[INDEX]...); }
};

template <auto FUNCTION, class... Parameters> constexpr Entry entry_of(void (*)(Parameters...), unsigned threads, unsigned cluster) {
    using Own = Caller<FUNCTION, Parameters...>;
    return {Own::template call<__integer_pack((unsigned)sizeof...(Parameters))...>, Own::PARAMETERS, sizeof...(Parameters), threads, cluster};
}

}  // namespace emulator
