// What all kernels share: number formats, vector loads and stores, activations, reductions, the batch's tables, and
// the watch on magnitudes.
//
// A kernel's source is this file, then its settings as constants and type names, then its own file. Every kernel gets
// THREADS, the size of its block, SHARED_BYTES, and CLUSTER, the number of blocks that work together.
#pragma once
#include "hw.cuh"

struct bf16 { u16 bits; };
struct f16 { u16 bits; };

template <class A, class B> constexpr bool SAME = false;
template <class A> constexpr bool SAME<A, A> = true;

// Two neighbours as they are stored.
template <class T> struct Pair;
template <> struct Pair<bf16> {
    u32 bits;
    static DEV Pair of(float low, float high) { return {pack_bf16(low, high)}; }
    DEV float low() const { return __uint_as_float(bits << 16); }
    DEV float high() const { return __uint_as_float(bits & 0xffff0000u); }
};
template <> struct Pair<f16> {
    u32 bits;
    static DEV Pair of(float low, float high) { return {pack_f16(low, high)}; }
    DEV float low() const { return f16_to_f32((u16)bits); }
    DEV float high() const { return f16_to_f32((u16)(bits >> 16)); }
};
template <> struct alignas(8) Pair<float> {
    float first, second;
    static DEV Pair of(float low, float high) { return {low, high}; }
    DEV float low() const { return first; }
    DEV float high() const { return second; }
};

template <class T> DEV float rounded(float value) { return Pair<T>::of(value, 0.0f).low(); }

DEV float widen(float value) { return value; }
template <class T> DEV float widen(T value) { return Pair<T>{value.bits}.low(); }
DEV void narrow(float* to, float value) { *to = value; }
template <class T> DEV void narrow(T* to, float value) { to->bits = (u16)Pair<T>::of(value, 0.0f).bits; }

// N neighbours, which move in accesses of up to 16 bytes. N is a power of two that divides their index.
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector { Pair<T> pairs[N / 2]; };

template <class T, int N> DEV void load(float (&values)[N], const T* from) {
    if constexpr (N == 1) {
        values[0] = widen(*from);
    } else {
        const Vector<T, N> vector = *(const Vector<T, N>*)from;
        UNROLL for (int i = 0; i < N / 2; i++) {
            values[2 * i] = vector.pairs[i].low();
            values[2 * i + 1] = vector.pairs[i].high();
        }
    }
}

// Leaves `values` as they were stored.
template <class T, int N> DEV void store(T* to, float (&values)[N]) {
    if constexpr (N == 1) {
        narrow(to, values[0]);
        values[0] = rounded<T>(values[0]);
    } else {
        Vector<T, N> vector;
        UNROLL for (int i = 0; i < N / 2; i++) {
            vector.pairs[i] = Pair<T>::of(values[2 * i], values[2 * i + 1]);
            values[2 * i] = vector.pairs[i].low();
            values[2 * i + 1] = vector.pairs[i].high();
        }
        *(Vector<T, N>*)to = vector;
    }
}

template <class T, int N> DEV void add_stored(float (&values)[N], const T* from) {
    float other[N];
    load(other, from);
    UNROLL for (int i = 0; i < N; i++) values[i] += other[i];
}

template <class T, int N> DEV void multiply_by_stored(float (&values)[N], const T* from) {
    float other[N];
    load(other, from);
    UNROLL for (int i = 0; i < N; i++) values[i] *= other[i];
}

constexpr float LOG2_E = 1.44269504f;
constexpr u32 INFINITY_BITS = 0x7f800000u;
DEV float minus_infinity() { return __uint_as_float(0xff800000u); }

DEV float fast_exp(float x) { return fast_exp2(x * LOG2_E); }
DEV float sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp(-x)); }

enum Activation { IDENTITY, SILU, GELU };

// No product here can merge with a neighbouring sum, so every kernel gets the same bits.
template <Activation KIND> DEV float activate(float x) {
    if constexpr (KIND == SILU) return x * sigmoid(x);
    else if constexpr (KIND == GELU) return x * sigmoid(x * fmaf(x * x, 0.0713548163f, 1.59576912f));
    else return x;
}

DEV int lane_index() { return threadIdx.x % 32; }

// Over each run of LANES lanes. All 32 must call, and all of a run get the same bits.
template <int LANES = 32> DEV float warp_sum(float value) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(~0u, value, step);
    return value;
}
template <int LANES = 32, class T> DEV T warp_max(T value) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) {
        const T other = __shfl_xor_sync(~0u, value, step);
        value = other > value ? other : value;
    }
    return value;
}
// The sum over this lane and the lower ones.
template <class T> DEV T warp_running_sum(T value) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const T lower = __shfl_up_sync(~0u, value, step);
        if (lane_index() >= step) value += lower;
    }
    return value;
}

// 1 / sqrt(x). A sum of squares that has overflowed gives NaN, where 0 would pass for a result.
DEV float inverse_root(float x) { return rsqrtf(x) + (x - x); }

// Deals the cells of an array out to all threads of the grid, without a division for each and without a 64-bit index.
struct Walk {
    u32 row, column, columns, row_step, column_step;

    DEV Walk(u32 columns) : columns(columns) {
        const u32 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
        row = thread / columns, column = thread % columns;
        row_step = threads / columns, column_step = threads % columns;
    }
    DEV void next() {
        row += row_step, column += column_step;
        if (column >= columns) column -= columns, row++;
    }
};

// Positions `first` to `end` of a sequence, whose first `prefix_length` positions are rows of another.
struct Span {
    u32 prefix_row, prefix_length, own_row, first, end;

    DEV u32 row_at(u32 position) const {
        return position + (position < prefix_length ? prefix_row : own_row - prefix_length);
    }
};
constexpr int SPAN_ROWS = 64;

struct Watch {
    u64* peaks;
    u32* bad_rows;
    // The token's row for each row of the operation; null if they are the same.
    const u32* token_rows;
    u32 first_row, step;
    // The bits of the largest sum that counts as finite.
    u32 sum_limit, padding;

    DEV u32 token_row(u32 row) const { return token_rows ? token_rows[row] : row; }
};

// Magnitudes are compared as bits, since NaN is then the largest and `fmaxf` would drop it.
DEV u32 magnitude(float value) { return __float_as_uint(value) & 0x7fffffffu; }
template <int N> DEV u32 magnitude(const float (&values)[N]) {
    float largest = values[0];
    UNROLL for (int i = 1; i < N; i++) largest = max_or_nan(fabsf(largest), fabsf(values[i]));
    return magnitude(largest);
}

enum Site { SUMS, OUTPUT };

// One thread's peak at one site. Blocks loop over their work, so that a launch makes few reports.
template <Site SITE> struct Watcher {
    const Watch& watch;
    u64 peak = 0;

    DEV Watcher(const Watch& watch) : watch(watch) {}

    DEV void see(u32 bits, u32 row) {
        row = watch.token_row(row);
        const u32 limit = SITE == SUMS ? watch.sum_limit : INFINITY_BITS - 1;
        if (bits > limit) atomicMax(watch.bad_rows + row, ~(2 * watch.step + SITE));
        const u64 seen = (u64)bits << 32 | ~(watch.first_row + row);
        if (bits < INFINITY_BITS && seen > peak) peak = seen;
    }
    // All lanes of a warp must call.
    DEV void report() {
        peak = warp_max(peak);
        u64* entry = watch.peaks + 2 * watch.step + SITE;
        // Atomics on one address queue up. The entry only grows, so even a stale reading spares most of them.
        if (lane_index() == 0 && peak > *entry) atomicMax(entry, peak);
    }
};
