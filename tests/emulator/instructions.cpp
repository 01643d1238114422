// Conversions, and the warp-wide instructions on the registers of all 32 lanes at once.
// Layouts are those of the PTX ISA's sections on mma fragments and on ldmatrix. Never adjust one to make a kernel pass.
#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "scheduler.h"
#include "shared_memory.h"

namespace emulator {

unsigned short round_to_bf16(float value) {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
unsigned short round_to_f16(float value) { return std::bit_cast<uint16_t>((_Float16)value); }
float widen_f16(unsigned short bits) { return std::bit_cast<_Float16>(bits); }

namespace {

struct ShuffleRegisters {
    uint64_t sent, received;
    unsigned source;
};
void shuffle_lanes(ShuffleRegisters (&lanes)[32]) {
    for (auto& lane : lanes) lane.received = lanes[lane.source % 32].sent;
}
void ballot_lanes(unsigned (&lanes)[32]) {
    unsigned votes = 0;
    for (int lane = 0; lane < 32; lane++) votes |= lanes[lane] << lane;
    for (auto& lane : lanes) lane = votes;
}

// A fragment is made of blocks of 8 lines and 16 bytes. Of each block, a lane holds 4 bytes of one line.
int line_of(int lane) { return lane / 4; }
int place_of(int lane, int element, int per_register = 2) { return lane % 4 * per_register + element % per_register; }

struct LoadRegisters {
    const uint16_t* row;
    uint32_t loaded[4];
};

// Lanes 8m to 8m + 7 point at the rows of matrix m, which goes to register m of every lane.
template <bool TRANSPOSED> void load_matrices(LoadRegisters (&lanes)[32]) {
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0; matrix < 4; matrix++) {
            auto element = [&](int i) -> uint32_t {
                const int line = line_of(lane), place = place_of(lane, i);
                return TRANSPOSED ? lanes[matrix * 8 + place].row[line] : lanes[matrix * 8 + line].row[place];
            };
            lanes[lane].loaded[matrix] = element(0) | element(1) << 16;
        }
}

struct StoreRegisters {
    uint16_t* row;
    uint32_t stored[4];
};

void store_matrices(StoreRegisters (&lanes)[32]) {
    for (int lane = 0; lane < 32; lane++)
        for (int matrix = 0; matrix < 4; matrix++)
            memcpy(lanes[matrix * 8 + line_of(lane)].row + place_of(lane, 0), &lanes[lane].stored[matrix], 4);
}

struct MmaRegisters {
    float sums[4];
    uint32_t a[4], b[2];
};

template <Operand KIND> float element(const uint32_t* registers, int i) {
    if (KIND == Operand::tf32) return std::bit_cast<float>(registers[i] & 0xffffe000);
    const uint16_t bits = registers[i / 2] >> i % 2 * 16;
    return KIND == Operand::f16 ? (float)std::bit_cast<_Float16>(bits) : std::bit_cast<float>((uint32_t)bits << 16);
}

// Stands for a card on which a kernel goes wrong.
const bool faulty_tensor_cores = getenv("EMULATED_FAULT");

// m16n8k16 for 16-bit operands, m16n8k8 for TF32.
template <Operand KIND> void multiply(MmaRegisters (&lanes)[32]) {
    constexpr int EACH = KIND == Operand::tf32 ? 1 : 2, DEPTH = 8 * EACH;
    using Row = float __attribute__((vector_size(32)));
    float a[16][DEPTH];
    Row b[DEPTH], sum[16];
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; lane++) {
        const int line = line_of(lane);
        for (int i = 0; i < 4 * EACH; i++)
            a[line + i / EACH % 2 * 8][place_of(lane, i, EACH) + i / EACH / 2 * DEPTH / 2] = element<KIND>(lanes[lane].a, i);
        for (int i = 0; i < 2 * EACH; i++) b[place_of(lane, i, EACH) + i / EACH * DEPTH / 2][line] = element<KIND>(lanes[lane].b, i);
        for (int i = 0; i < 4; i++) sum[line + i / 2 * 8][place_of(lane, i)] = lanes[lane].sums[i];
    }
    if (faulty_tensor_cores) b[3] = Row{};
    for (int k = 0; k < DEPTH; k++)
        for (int row = 0; row < 16; row++) sum[row] += a[row][k] * b[k];
#pragma GCC unroll 32
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < 4; i++) lanes[lane].sums[i] = sum[line_of(lane) + i / 2 * 8][place_of(lane, i)];
}

}  // namespace

unsigned long long shuffle(unsigned long long sent, unsigned source, int line) {
    return collective<shuffle_lanes>(ShuffleRegisters{sent, 0, source}, line).received;
}

unsigned ballot(bool vote, int line) { return collective<ballot_lanes>(unsigned{vote}, line); }

void ldmatrix(unsigned (&registers)[4], const void* row, bool transposed, int line) {
    require_shared_chunk(row, line);
    const LoadRegisters mine{(const uint16_t*)row, {}};
    const auto& result = transposed ? collective<load_matrices<true>>(mine, line) : collective<load_matrices<false>>(mine, line);
    memcpy(registers, result.loaded, sizeof registers);
}

void stmatrix(const unsigned (&r)[4], void* row, int line) {
    require_shared_chunk(row, line);
    collective<store_matrices>(StoreRegisters{(uint16_t*)row, {r[0], r[1], r[2], r[3]}}, line);
}

void mma(Operand operand, float* sums, const unsigned (&r)[6], int line) {
    const MmaRegisters mine{{sums[0], sums[1], sums[2], sums[3]}, {r[0], r[1], r[2], r[3]}, {r[4], r[5]}};
    const auto& result = operand == Operand::bf16  ? collective<multiply<Operand::bf16>>(mine, line)
                         : operand == Operand::f16 ? collective<multiply<Operand::f16>>(mine, line)
                                                   : collective<multiply<Operand::tf32>>(mine, line);
    memcpy(sums, result.sums, sizeof result.sums);
}

}  // namespace emulator
