// What a warp of `product_hopper.cu` does with its sums: the gate, the residual sum or the tally, the watch, the stores.
//
// Its 16 rows pass through shared memory 128 bytes at a time, so that eight lanes store a whole cache line. Rows past a
// tile's slots and columns past the outputs hold anything, and are neither stored nor watched.
#pragma once
#include "hopper.cuh"
#include "schedule.cuh"
#include "tally.cuh"
#include "tile.cuh"

constexpr bool GATED = ACTIVATION != IDENTITY;
constexpr int TILE_OUTPUTS = GATED ? 128 : 256;
using Results = Tile<16, PANEL>;

// A warp's part of the output. Lane `l` has the slot of row `l % 16`.
struct Patch { u32 slot, first_output; };

struct Destination {
    Results results;
    Output* output;
    u32 outputs;
    // For a head, whose output 0 is `first_token`.
    const u32* targets;
    u32 first_token;
    Watcher<SUMS> sum_watcher;
    Watcher<OUTPUT> watcher;

    DEV Destination(u32 staging, Output* output, u32 outputs, const u32* targets, u32 first_token, const Watch& watch)
        : results{shared_pointer(staging)}, output(output), outputs(outputs), targets(targets), first_token(first_token),
          sum_watcher(watch), watcher(watch) {}

    // A job's life: `prepare` after the start of each of its panels, `take` at its end, and PIECES calls of `finish` during the
    // next job. What a finisher does not need does nothing.
    static constexpr u32 PIECES = 0;
    DEV void prepare(Patch, u32, u32) {}
    DEV void finish(int) {}

    DEV Patch nothing() const { return {NO_SLOT, outputs}; }
    // On the way out, a lane has one chunk of each of four rows.
    static DEV u32 row_of(int i) { return i / 2 * 8 + i % 2 * 4 + lane_index() / 8; }
    DEV const float* staged(int i) const { return (float*)results.at(i / 2 * 8, 0, row_of(i % 2), lane_index() % 8 * CHUNK); }
    // Chunk number `own` from output `first` on.
    DEV float* chunk(u32 slot, u32 first, u32 own = lane_index() % 8) const {
        constexpr u32 BYTES = sizeof(Output);
        return (float*)((char*)output + (first * BYTES + 16 * own) + (u64)slot * (outputs * BYTES));
    }

    DEV void see(u32 sum_bits, u32 bits, u32 slot) {
        if (slot == NO_SLOT) return;
        sum_watcher.see(sum_bits, slot / CHOSEN);
        if (FINAL) watcher.see(bits, slot / CHOSEN);
    }
    DEV void report() {
        sum_watcher.report();
        if (FINAL) watcher.report();
    }
};

template <class T> struct Finisher;

// Rounded sums take half the registers, so they wait there, and are finished in pieces while the tensor cores work on the
// next job.
template <> struct Finisher<bf16> : Destination {
    static constexpr u32 PIECES = 8;
    const u32 own_line = kept(shared_address(results.at(0, 0, lane_index() % 16, lane_index() / 16 * CHUNK)));
    Fragment<LEFT> held[16] = {};
    Patch patch = nothing();
    // Pairs, for each of the lane's two rows of sums.
    u32 largest_sums[2] = {}, largest[2] = {};

    DEV void take(const float (&sums)[128], Patch own) {
        UNROLL for (int i = 0; i < 64; i++) held[i / 4].blocks[i % 4] = Pair<bf16>::of(sums[2 * i], sums[2 * i + 1]);
        patch = own;
    }

    // Stages 16 outputs.
    DEV void stage(int block) {
        u32 bits[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const Pair<bf16> pair = held[block].blocks[i], gate = held[block % 8 + 8].blocks[i];
            bits[i] = pair.bits;
            largest_sums[i % 2] = larger_bf16s(largest_sums[i % 2], pair.bits);
            if (!GATED) continue;
            bits[i] = pack_bf16(activate<ACTIVATION>(gate.low()) * pair.low(), activate<ACTIVATION>(gate.high()) * pair.high());
            largest_sums[i % 2] = larger_bf16s(largest_sums[i % 2], gate.bits);
            largest[i % 2] = larger_bf16s(largest[i % 2], bits[i]);
        }
        stmatrix(own_line ^ block % 4 * 32, bits);
    }

    DEV void store_panel(u32 first) {
        float chunks[4][4];
        __syncwarp();
        UNROLL for (int i = 0; i < 4; i++) load(chunks[i], staged(i));
        __syncwarp();
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 slot = __shfl_sync(~0u, patch.slot, row_of(i));
            store_if(slot != NO_SLOT, chunk(slot, first), chunks[i]);
        }
    }

    DEV void finish(int piece) {
        constexpr int BLOCKS = TILE_OUTPUTS / 16 / PIECES;
        const u32 first = patch.first_output + piece * BLOCKS / 4 * PANEL;
        if (first < outputs) {
            UNROLL for (int i = 0; i < BLOCKS; i++) stage(piece * BLOCKS + i);
            if ((piece + 1) * BLOCKS % 4 == 0) store_panel(first);
        }
        if (piece < PIECES - 1) return;
        const auto bits = [](u32 pair) { return max(magnitude(Pair<bf16>{pair}.low()), magnitude(Pair<bf16>{pair}.high())); };
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 slot = __shfl_sync(~0u, patch.slot, Sums::row_of(2 * half));
            see(bits(largest_sums[half]), bits((GATED ? largest : largest_sums)[half]), slot);
            largest_sums[half] = largest[half] = 0;
        }
    }
};

// Floats have no room to wait. The tensor cores are idle while they are stored, so what they are added to is in L2 by then.
template <> struct Finisher<float> : Destination {
    // Early enough for memory to serve all blocks at once, and late enough for the operands not to push the lines out.
    static constexpr u32 PANELS_AHEAD = 24;

    DEV void prepare(Patch patch, u32 panel, u32 panels) {
        const u32 turn = panel + min(panels, PANELS_AHEAD) - panels, column = patch.first_output + turn * 32;
        if (ACCUMULATE && turn < 8 && patch.slot != NO_SLOT && column < outputs)
            prefetch(chunk(patch.slot, column, lane_index() / 16 * 4));
    }

    DEV void take(const float (&sums)[128], Patch patch) {
        u32 slots[4], largest_sums[4] = {}, largest[4] = {};
        float* chunks[4];
        UNROLL for (int i = 0; i < 4; i++) {
            slots[i] = __shfl_sync(~0u, patch.slot, row_of(i));
            chunks[i] = chunk(slots[i], patch.first_output);
        }
        UNROLL for (int panel = 0; panel < TILE_OUTPUTS / PANEL; panel++) {
            if (patch.first_output + panel * PANEL >= outputs) break;
            float before[2][4][4] = {};
            UNROLL for (int i = 0; i < 8; i++)
                if (ACCUMULATE && slots[i % 4] != NO_SLOT) load(before[i / 4][i % 4], chunks[i % 4] + panel * PANEL + i / 4 * 32);
            UNROLL for (int half = 0; half < 2; half++) {
                // A float takes the place of two operands.
                UNROLL for (int i = 0; i < 8; i++) {
                    const float* pair = sums + 32 * panel + 16 * half + 2 * i;
                    *(Pair<float>*)results.at(i % 2 * 8, i / 2 * 16, lane_index() / 4, lane_index() % 4 * 4) = {pair[0], pair[1]};
                }
                __syncwarp();
                UNROLL for (int i = 0; i < 4; i++) {
                    float values[4];
                    load(values, staged(i));
                    largest_sums[i] = max(largest_sums[i], magnitude(values));
                    if (ACCUMULATE) UNROLL for (int j = 0; j < 4; j++) values[j] += before[half][i][j];
                    largest[i] = max(largest[i], magnitude(values));
                    store_if(slots[i] != NO_SLOT, chunks[i] + panel * PANEL + half * 32, values);
                }
                __syncwarp();
            }
        }
        UNROLL for (int i = 0; i < 4; i++) see(largest_sums[i], largest[i], slots[i]);
    }
};

// Logits never leave their registers. Each row gets a tally for each job, and `merge.cu` adds them up.
template <> struct Finisher<Tally> : Destination {
    u32 target = 0;

    DEV void prepare(Patch patch, u32 panel, u32) {
        if (panel == 0 && patch.slot != NO_SLOT) target = targets[patch.slot];
    }

    DEV void take(const float (&sums)[128], Patch patch) {
        if (patch.first_output >= outputs) return;
        const u32 first = first_token + patch.first_output, own = Sums::column_of(0), tokens = outputs - patch.first_output;
        const bool has_targets = __ballot_sync(~0u, target - first < TILE_OUTPUTS) != 0;
        const auto column_of = [](int i) { return i / 2 * 8 + i % 2; };
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 slot = __shfl_sync(~0u, patch.slot, Sums::row_of(2 * half));
            const u32 wanted = __shfl_sync(~0u, target, Sums::row_of(2 * half)) - first - own;
            float logits[64], found = 0;
            UNROLL for (int i = 0; i < 64; i++) logits[i] = sums[i / 2 * 4 + half * 2 + i % 2];
            // Rows past the end of the weights are copied as zeros, which change neither the watch nor the target.
            see(magnitude(logits), 0, slot);
            if (has_targets) UNROLL for (int i = 0; i < 64; i++) found = column_of(i) == wanted ? logits[i] : found;
            if (tokens < TILE_OUTPUTS)
                UNROLL for (int i = 16; i < 64; i++) logits[i] = i / 16 * PANEL < tokens ? logits[i] : minus_infinity();
            Tally tally = tally_of<4>(logits, first + own, column_of);
            tally.target = warp_sum<4>(found);
            const u32 across = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
            if (slot != NO_SLOT && own == 0) ((Tally*)output)[(u64)slot * across + patch.first_output / TILE_OUTPUTS] = tally;
        }
    }
};
