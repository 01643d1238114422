// What `experts.cu` computes, with Hopper's `wgmma`: for BF16, where 64 divides `inputs` and `outputs`.
//
// Settings: Operand, SPLIT, ACTIVATION and FINAL, as there. The maps have the slab's rows, in boxes of 128 x 64; without a
// gate they are the same.
//
// A block takes 128 slots of one expert and 256 rows of weights at a time. Its first four warps only load: they gather the
// slots' rows, and one thread has the weights copied. The other eight multiply 16 slots each. Two barriers a stage tell
// them when it is full and when it is empty, so loading runs ahead into the next tile while the last is stored. With a
// gate, the weights are 128 rows of each matrix, so the two sums meet in registers. Rows past the slots repeat the last.
#include "hopper.cuh"
#include "schedule.cuh"
#include "tile.cuh"

constexpr bool GATED = ACTIVATION != IDENTITY;
constexpr int STAGES = 4, LOADERS = 128, WARPS = 8, TILE_OUTPUTS = GATED ? 128 : 256;
using Box = Tile<128, PANEL>;
using Results = Tile<16, PANEL>;
constexpr int STAGE_BYTES = 3 * Box::BYTES, RESULTS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = RESULTS_AT + WARPS * Results::BYTES;
static_assert(SAME<Operand, bf16> && THREADS == LOADERS + 32 * WARPS && SHARED_BYTES >= 1024 + BARRIERS_AT + 16 * STAGES);

// The hardware permutes chunks by their address, which agrees with `Tile` only from a multiple of 1024 on.
DEV char* aligned_memory() { return shared_memory() + (-shared_address(shared_memory()) & 1023); }

struct Ring {
    u32 stage, parity;

    DEV char* inputs() const { return aligned_memory() + stage * STAGE_BYTES; }
    DEV u32 weights() const { return shared_address(inputs()) + Box::BYTES; }
    DEV u32 full() const { return shared_address(aligned_memory()) + BARRIERS_AT + 8 * stage; }
    DEV u32 empty() const { return full() + 8 * STAGES; }
    DEV void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Names a tile for `wgmma`: its address in units of 16 bytes, 1024 bytes from each 8 rows to the next, rows of 128 bytes.
DEV u64 descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

struct Job {
    const u32* slots;
    u32 expert, count, first_output;

    DEV u32 slot(u32 row) const { return slots[min(row, count - 1)]; }
};

DEV void load_job(Ring& ring, const Job& job, const bf16* input, const TensorMap& weights, const TensorMap& gate,
                  u32 slots_a_row, u32 inputs, u32 outputs) {
    const u32 own_row = threadIdx.x / 8, own_input = threadIdx.x % 8 * CHUNK, first_row = job.expert * outputs + job.first_output;
    const bf16* sources[8];
    UNROLL for (int i = 0; i < 8; i++) sources[i] = input + (u64)(job.slot(16 * i + own_row) / slots_a_row) * inputs + own_input;
    _Pragma("unroll 1") for (u32 column = 0; column < inputs; column += PANEL, ring.advance()) {
        wait_for_phase(ring.empty(), ring.parity);
        if (threadIdx.x == 0) {
            arrive_announcing(ring.full(), 2 * Box::BYTES);
            copy_box(ring.weights(), weights, column, first_row, ring.full());
            copy_box(ring.weights() + Box::BYTES, gate, column, first_row + (GATED ? 0 : 128), ring.full());
        }
        UNROLL for (int i = 0; i < 8; i++) copy_async(Box{ring.inputs()}.at(16 * i, 0, own_row, own_input), sources[i] + column);
        arrive_after_copies(ring.full());
    }
}

DEV void multiply_job(Ring& ring, float (&sums)[128], int warp, u32 panels) {
    u32 last_empty = 0;
    _Pragma("unroll 1") for (u32 panel = 0; panel < panels; panel++, ring.advance()) {
        wait_for_phase(ring.full(), ring.parity);
        fence_async_proxy();
        const u64 left = descriptor(shared_address(ring.inputs()) + warp / 4 * 64 * 128), right = descriptor(ring.weights());
        begin_products();
        UNROLL for (int step = 0; step < 4; step++) multiply_async(sums, left + 2 * step, right + 2 * step, panel | step);
        commit_products();
        if (panel > 0 && lane_index() == 0) arrive(last_empty);
        last_empty = ring.empty();
    }
    finish_products(sums);
    if (lane_index() == 0) arrive(last_empty);
}

// Puts 64 outputs of the warp's slots into `results`, and follows the largest magnitudes of the lane's two rows.
DEV void finish_panel(Results results, const float (&sums)[128], int panel, float (&largest_sums)[2], float (&largest)[2]) {
    UNROLL for (int left = 0; left < PANEL; left += 16) {
        Sums values;
        UNROLL for (int i = 0; i < 8; i++) {
            const int own = (panel * PANEL + left) / 2 + i, half = i / 2 % 2;
            values.at[i] = sums[own];
            largest_sums[half] = max_or_nan(largest_sums[half], fabsf(sums[own]));
            if constexpr (GATED) {
                largest_sums[half] = max_or_nan(largest_sums[half], fabsf(sums[own + 64]));
                const auto both = Pair<bf16>::of(sums[own + 64], sums[own]);
                values.at[i] = activate<ACTIVATION>(both.low()) * both.high();
            }
            if (FINAL) largest[half] = max_or_nan(largest[half], fabsf(values.at[i]));
        }
        results.put(0, left, values.operand());
    }
}

KERNEL __launch_bounds__(THREADS, 1)
    run_experts_hopper(bf16* __restrict__ output, const bf16* __restrict__ input, const __grid_constant__ TensorMap weights,
                       const __grid_constant__ TensorMap gate, const ExpertTile* __restrict__ tiles,
                       const u32* __restrict__ lists, u32 rows, u32 chosen, u32 slots_a_row, u32 inputs, u32 outputs,
                       Watch watch) {
    // The shuffle tells the compiler that all lanes have the same number.
    const int warp = __shfl_sync(~0u, (int)threadIdx.x / 32, 0) - LOADERS / 32, lane = lane_index();
    const u32 across = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS, jobs = tiles[0].count * across;
    const auto job_at = [&](u32 index) {
        const ExpertTile tile = tiles[1 + index / across];
        return Job{lists + (u64)tile.expert * rows + tile.first, tile.expert, tile.count, index % across * TILE_OUTPUTS};
    };
    if (threadIdx.x < STAGES) {
        init_barrier(Ring{threadIdx.x, 0}.full(), LOADERS + 1);
        init_barrier(Ring{threadIdx.x, 0}.empty(), WARPS);
    }
    __syncthreads();

    // The block starts with 168 registers a thread, which these two counts share out.
    if (warp < 0) {
        release_registers<56>();
        Ring ring{0, 1};
        for (u32 index = blockIdx.x; index < jobs; index += gridDim.x)
            load_job(ring, job_at(index), input, weights, gate, slots_a_row, inputs, outputs);
        commit_copies();
        wait_for_copies<0>();
        return;
    }
    claim_registers<224>();
    Ring ring{0, 0};
    const Results results{aligned_memory() + RESULTS_AT + warp * Results::BYTES};
    Watcher<SUMS> sum_watcher(watch);
    Watcher<OUTPUT> watcher(watch);
    float sums[128] = {};  // Without a value, NVRTC 12.4 waits after every product.
    for (u32 index = blockIdx.x; index < jobs; index += gridDim.x) {
        const Job job = job_at(index);
        const u32 own_slot = job.slot(16 * warp + lane % 16);
        multiply_job(ring, sums, warp, inputs / PANEL);

        float largest_sums[2] = {}, largest[2] = {};
        UNROLL for (int panel = 0; panel < TILE_OUTPUTS / PANEL; panel++) {
            const u32 first = job.first_output + panel * PANEL, column = lane % 8 * CHUNK;
            if (first >= outputs) break;
            finish_panel(results, sums, panel, largest_sums, largest);
            __syncwarp();
            UNROLL for (int top = 0; top < 16; top += 4) {
                const u32 row = top + lane / 8, slot = __shfl_sync(~0u, own_slot, row);
                using Chunk = Vector<bf16, CHUNK>;
                if (16 * warp + row < job.count) *(Chunk*)(output + (u64)slot * outputs + first + column) = *(Chunk*)results.at(0, 0, row, column);
            }
            __syncwarp();
        }
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 row = __shfl_sync(~0u, own_slot, Sums::row_of(2 * half)) / chosen;
            sum_watcher.see(magnitude(largest_sums[half]), row);
            if (FINAL) watcher.see(magnitude(rounded<bf16>(largest[half])), row);
        }
    }
    sum_watcher.report();
    if (FINAL) watcher.report();
}
