// The vocabulary of the tensor-core kernels: tiles in shared memory, and 16 x 16 fragments and sums in a warp's
// registers.
//
// Settings: `Operand` is bf16, f16 or float. Floats are multiplied as TF32, or with SPLIT as sums of two TF32 values,
// which is as exact as F32.
//
// A 16 x 16 matrix is four blocks of 8 x 8. Of each, lane `l` holds line `l / 4`, places `l % 4 * 2` and the next,
// whatever the operand. So sums become a left operand without leaving their lane.
#pragma once
#include "common.cuh"

constexpr int OPERAND_BYTES = sizeof(Operand);
// Operands in 16 bytes, and in a row of a panel.
constexpr int CHUNK = 16 / OPERAND_BYTES, PANEL = 8 * CHUNK;

// In `left · rightᵀ`, both have lines (rows and columns of the result) and a depth, which is summed over.
enum Side { LEFT, RIGHT };

template <Side SIDE, class T = Operand> struct Fragment {
    Pair<T> blocks[4];

    // Where a block starts. The orders are those in which `mma` takes its registers.
    static DEV int line_of(int block) { return (SIDE == LEFT ? block % 2 : block / 2) * 8; }
    static DEV int depth_of(int block) { return (SIDE == LEFT ? block / 2 : block % 2) * 8; }

    // The same lines of a left operand.
    DEV Fragment<RIGHT, T> on_the_right() const { return {blocks[0], blocks[2], blocks[1], blocks[3]}; }
};

struct Sums {
    float at[8] = {};

    static DEV int row_of(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
    static DEV int column_of(int i) { return lane_index() % 4 * 2 + i % 2 + i / 4 * 8; }

    DEV Fragment<LEFT> operand() const {
        Fragment<LEFT> fragment;
        UNROLL for (int i = 0; i < 4; i++) fragment.blocks[i] = Pair<Operand>::of(at[2 * i], at[2 * i + 1]);
        return fragment;
    }
};

// sums += left · rightᵀ
template <class T> DEV void multiply(Sums& sums, const Fragment<LEFT, T>& left, const Fragment<RIGHT, T>& right) {
    UNROLL for (int half = 0; half < 2; half++) {
        float* d = sums.at + 4 * half;
        const Pair<T>*a = left.blocks, *b = right.blocks + 2 * half;
        if constexpr (SAME<T, bf16>) {
            mma_bf16(d, a[0].bits, a[1].bits, a[2].bits, a[3].bits, b[0].bits, b[1].bits);
        } else if constexpr (SAME<T, f16>) {
            mma_f16(d, a[0].bits, a[1].bits, a[2].bits, a[3].bits, b[0].bits, b[1].bits);
        } else {
            // Tensor cores round their sums towards zero, which would add up over a long depth.
            float fresh[4] = {};
            UNROLL for (int step = 0; step < 2; step++) {
                // The instruction wants depths `l % 4` and 4 more. Any order serves that both sides share.
                const Pair<T> upper = a[2 * step], lower = a[2 * step + 1], other = b[step];
                const float x[6] = {upper.low(), lower.low(), upper.high(), lower.high(), other.low(), other.high()};
                u32 big[6], small[6];
                UNROLL for (int i = 0; i < 6; i++) {
                    // Rounding the bits is quicker, and may lose a NaN, which the rest then keeps. Tensor cores cut that to size.
                    big[i] = SPLIT ? __float_as_uint(x[i]) + 0x1000 & 0xffffe000u : round_to_tf32(x[i]);
                    small[i] = __float_as_uint(x[i] - __uint_as_float(big[i]));
                }
                if constexpr (SPLIT) {
                    mma_tf32(fresh, small[0], small[1], small[2], small[3], big[4], big[5]);
                    mma_tf32(fresh, big[0], big[1], big[2], big[3], small[4], small[5]);
                }
                mma_tf32(SPLIT ? fresh : d, big[0], big[1], big[2], big[3], big[4], big[5]);
            }
            if constexpr (SPLIT) UNROLL for (int i = 0; i < 4; i++) d[i] += fresh[i];
        }
    }
}

// Fills a chunk of shared memory with the first `count` values of `source(i)`, and zeros after them. WHOLE promises that
// the values are neighbours from a 16-byte boundary on, and that `count` does not cut the chunk. The chunk is complete
// after the wait for its group of copies.
template <bool WHOLE, class Source> DEV void fill_chunk(Operand* to, int count, Source source) {
    if constexpr (WHOLE && SAME<decltype(source(0)), const Operand*>) {
        if (count > 0) copy_async(to, source(0));
        else *(Vector<Operand, CHUNK>*)to = {};
    } else {
        float values[CHUNK];
        UNROLL for (int i = 0; i < CHUNK; i++) values[i] = i < count ? widen(*source(i)) : 0.0f;
        store(to, values);
    }
}

// A matrix in shared memory, as panels whose rows have 128 bytes. The chunks of a row are permuted by the row's number,
// so that neither a column of chunks nor a lane's floats meet in a bank.
template <int ROWS, int COLUMNS> struct Tile {
    static_assert(ROWS % 16 == 0 && COLUMNS % 16 == 0);
    static constexpr int PANELS = (COLUMNS + PANEL - 1) / PANEL, BYTES = PANELS * ROWS * 128;
    char* bytes;

    // The value at (top + row, left + column), where 8 divides `top`, and `left` and `column` share no bit and no
    // panel's border. Known corners and a lane's own offsets stay apart, so that they fold into few registers.
    DEV Operand* at(int top, int left, u32 row, u32 column) const {
        const u32 twist = ((row & 6) ^ (row & 1) * (OPERAND_BYTES == 2 ? 1 : 4)) << 4;
        const u32 within = (column * OPERAND_BYTES ^ twist) ^ (u32)left % PANEL * OPERAND_BYTES;
        return (Operand*)(bytes + ((u32)left / PANEL * ROWS + top) * 128 + (row * 128 + within));
    }
    DEV Operand* at(u32 row, u32 column) const { return at(0, column, row, 0); }

    // The whole block starts to load `*source(row, column)` for the first `columns`, and zeros for the rest.
    template <bool WHOLE, class Source> DEV void fill(int columns, Source source) const {
        constexpr int PASS = THREADS / 8;
        UNROLL for (int top = 0; top < ROWS; top += PASS) {
            const int row = top + threadIdx.x / 8, own = threadIdx.x % 8 * CHUNK;
            if (ROWS % PASS != 0 && row >= ROWS) break;
            UNROLL for (int left = 0; left < COLUMNS; left += PANEL) {
                const int column = left + own;
                if (COLUMNS % PANEL != 0 && column >= COLUMNS) break;
                fill_chunk<WHOLE>(at(0, left, row, own), columns - column, [&](int i) { return source(row, column + i); });
            }
        }
    }

    // The fragment whose corner is (top, left). Its lines are the tile's rows, or with TRANSPOSED its columns.
    template <Side SIDE, bool TRANSPOSED = false, class T = Operand> DEV Fragment<SIDE, T> fragment(int top, int left) const {
        Fragment<SIDE, T> fragment;
        const int lane = lane_index();
        if constexpr (sizeof(T) == 2) {
            const int line = fragment.line_of(lane / 8), depth = fragment.depth_of(lane / 8);
            u32 bits[4];
            if constexpr (TRANSPOSED) ldmatrix_transposed(bits, at(top, left, depth + lane % 8, line));
            else ldmatrix(bits, at(top, left, line + lane % 8, depth));
            UNROLL for (int i = 0; i < 4; i++) fragment.blocks[i].bits = bits[i];
        } else {
            UNROLL for (int i = 0; i < 4; i++) {
                const int line = fragment.line_of(i), depth = fragment.depth_of(i), place = lane % 4 * 2;
                if constexpr (TRANSPOSED) {
                    fragment.blocks[i].first = *(T*)at(top + depth, left + line, place, lane / 4);
                    fragment.blocks[i].second = *(T*)at(top + depth, left + line, place + 1, lane / 4);
                } else {
                    fragment.blocks[i] = *(Pair<T>*)at(top + line, left + depth, lane / 4, place);
                }
            }
        }
        return fragment;
    }

    DEV void put(int top, int left, const Fragment<LEFT>& fragment) const {
        UNROLL for (int i = 0; i < 4; i++) {
            const int line = fragment.line_of(i), depth = fragment.depth_of(i);
            *(Pair<Operand>*)at(top + line, left + depth, lane_index() / 4, lane_index() % 4 * 2) = fragment.blocks[i];
        }
    }
};
