// What `product.cu` computes, with Hopper's `wgmma`: for BF16, where 64 divides `inputs` and `outputs`. Sums run over the
// inputs in one fixed order.
//
// Settings: Operand, SPLIT, Output, ACTIVATION, ROUTED, CHOSEN and FINAL, as there; GATHERS, unless `arranged` has the input's
// rows in the order of the tiles. Dense floats can ACCUMULATE, and a head's Output is Tally. The maps have boxes of 128 x 64,
// and without a gate the two of the weights are the same.
//
// A block takes a tile of 128 rows, and 256 rows of weights, at a time. Its first four warps only load, and the other eight
// multiply 16 rows each. Two barriers a stage tell them when it is full and when it is empty, so loading runs ahead into
// the next job. With a gate, the weights are 128 rows of each matrix, so the two sums meet in registers. The two blocks of
// a cluster take neighbouring tiles, and if those have one expert, each block loads half of the weights for both.
#include "results_hopper.cuh"

constexpr int STAGES = 4, LOADERS = 128, WARPS = 8, SLOTS_A_ROW = FINAL ? CHOSEN : 1;
using Box = Tile<128, PANEL>;
constexpr int STAGE_BYTES = 3 * Box::BYTES, RESULTS_AT = STAGES * STAGE_BYTES, BARRIERS_AT = RESULTS_AT + WARPS * Results::BYTES;
static_assert(SAME<Operand, bf16> && THREADS == LOADERS + 32 * WARPS && CLUSTER == 2);
static_assert(SHARED_BYTES >= 1024 + BARRIERS_AT + 16 * STAGES);

DEV u32 block_rank() { return blockIdx.x % CLUSTER; }

struct Ring {
    u32 base, stage, parity;

    DEV u32 inputs() const { return base + stage * STAGE_BYTES; }
    DEV u32 weights(int half) const { return inputs() + (1 + half) * Box::BYTES; }
    DEV u32 full() const { return base + BARRIERS_AT + 8 * stage; }
    DEV u32 empty() const { return full() + 8 * STAGES; }
    DEV void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Either block may fill a stage of both, so each must hear that the other has read its own.
DEV void release(u32 empty) {
    if (lane_index() < CLUSTER) arrive_in_block(empty, lane_index());
}

// Names 16 columns of a tile for `wgmma`: their address in units of 16 bytes, 1024 bytes from each 8 rows to the next, rows of
// 128 bytes.
DEV u64 descriptor(u32 tile, int step) { return ((tile & 0x3ffff) >> 4 | 1 << 16) + 2 * step | 64ull << 32 | 1ull << 62; }

struct Job {
    ExpertTile tile;
    u32 number, first_output;
};

struct Jobs {
    Tiles<ROUTED> tiles;
    u32 across, pairs;

    DEV u32 count() const { return pairs * across; }
    // Past the last job, the tile is empty.
    DEV Job at(u32 index) const {
        if (index >= count()) return {};
        // Jobs that run together share a band of rows, so that L2 serves most of both operands. An expert is a band.
        constexpr u32 BAND = ROUTED ? 1 : 8;
        const u32 top = index / (BAND * across) * BAND, within = index - top * across, height = ROUTED ? 1 : min(BAND, pairs - top);
        const u32 number = (top + within % height) * CLUSTER + block_rank();
        return {tiles.at(number), number, within / height * TILE_OUTPUTS};
    }
};

DEV void load_job(Ring& ring, const Jobs& jobs, const Job& job, const bf16* input, const TensorMap& arranged,
                  const TensorMap& weights, const TensorMap& gate, u32 inputs, u32 outputs) {
    const u32 own_row = threadIdx.x / 8, own_input = threadIdx.x % 8 * CHUNK;
    const u32 first_row = job.tile.expert * outputs + job.first_output, second_row = first_row + (GATED ? 0 : 128);
    const bool shares = jobs.tiles.at(job.number ^ 1).expert == job.tile.expert;
    const bf16* sources[8];
    UNROLL for (int i = 0; i < 8; i++) {
        const u32 slot = GATHERS ? jobs.tiles.slot(job.tile, 16 * i + own_row) : NO_SLOT;
        sources[i] = input + (u64)(slot == NO_SLOT ? 0 : slot / SLOTS_A_ROW) * inputs + own_input;
    }
    _Pragma("unroll 1") for (u32 column = 0; column < inputs; column += PANEL, ring.advance()) {
        wait_for_phase(ring.empty(), ring.parity);
        __syncwarp();  // No lane may fall a whole phase behind the one that fills the stage.
        if (threadIdx.x == 0) {
            arrive_announcing(ring.full(), GATHERS ? 2 * Box::BYTES : STAGE_BYTES);
            if (!GATHERS) copy_box(ring.inputs(), arranged, column, job.number * TILE_ROWS, ring.full());
            if (!shares) {
                copy_box(ring.weights(0), weights, column, first_row, ring.full());
                copy_box(ring.weights(1), gate, column, second_row, ring.full());
            } else if (block_rank() == 0) {
                copy_box_to_both(ring.weights(0), weights, column, first_row, ring.full());
            } else {
                copy_box_to_both(ring.weights(1), gate, column, second_row, ring.full());
            }
        }
        if constexpr (GATHERS) {
            const Box box{shared_pointer(ring.inputs())};
            UNROLL for (int i = 0; i < 8; i++) copy_async(box.at(16 * i, 0, own_row, own_input), sources[i] + column);
            arrive_after_copies(ring.full());
        }
    }
}

// Finishes the last job, piece by piece, while the tensor cores work on this one, which may have no panels.
DEV void multiply_job(Ring& ring, float (&sums)[128], int warp, u32 panels, Patch patch, Finisher<Output>& finisher) {
    u32 last_empty = 0;
    const auto start = [&](u32 panel) {
        wait_for_phase(ring.full(), ring.parity);
        if (GATHERS) fence_async_proxy();
        const u32 left = ring.inputs() + warp / 4 * 64 * 128;
        begin_products();
        UNROLL for (int step = 0; step < 4; step++)
            multiply_async(sums, descriptor(left, step), descriptor(ring.weights(0), step), panel | step);
        commit_products();
        if (panel > 0) release(last_empty);
        last_empty = ring.empty();
        ring.advance();
        finisher.prepare(patch, panel, panels);
    };
    UNROLL for (int piece = 0; piece < finisher.PIECES; piece++) {
        if (piece < panels) start(piece);
        finisher.finish(piece);
    }
    _Pragma("unroll 1") for (u32 panel = finisher.PIECES; panel < panels; panel++) start(panel);
    finish_products(sums);
    if (panels > 0) release(last_empty);
    finisher.take(sums, panels > 0 ? patch : finisher.nothing());
}

// For four warps that have no rows in a tile.
DEV void pass_job(Ring& ring, u32 panels) {
    _Pragma("unroll 1") for (u32 panel = 0; panel < panels; panel++, ring.advance()) {
        wait_for_phase(ring.full(), ring.parity);
        __syncwarp();
        release(ring.empty());
    }
}

KERNEL __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(THREADS, 1)
    run_product_hopper(Output* __restrict__ output, const bf16* __restrict__ input, const __grid_constant__ TensorMap arranged,
                       const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap gate,
                       const ExpertTile* __restrict__ tiles, const u32* __restrict__ lists, u32 rows, u32 inputs,
                       u32 outputs, const u32* __restrict__ targets, u32 first_token, Watch watch) {
    // A shuffle tells the compiler that all lanes have the same number.
    const int warp = __shfl_sync(~0u, (int)threadIdx.x / 32, 0) - LOADERS / 32;
    // The hardware permutes chunks by their address, which agrees with `Tile` only from a multiple of 1024 on.
    const u32 base = __shfl_sync(~0u, shared_address(shared_memory()) + 1023 & ~1023u, 0);
    const Tiles<ROUTED> all{tiles, lists, rows};
    const Jobs jobs{all, (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS, (all.count() + 1) / CLUSTER};
    const u32 first_job = blockIdx.x / CLUSTER, job_step = gridDim.x / CLUSTER, panels = inputs / PANEL;
    if (threadIdx.x < STAGES) {
        init_barrier(Ring{base, threadIdx.x, 0}.full(), GATHERS ? LOADERS + 1 : 1);
        init_barrier(Ring{base, threadIdx.x, 0}.empty(), CLUSTER * WARPS);
    }
    meet_cluster();

    // Each job is looked up during the one before.
    Job next = jobs.at(first_job);
    // The block starts with 168 registers a thread, which the two counts share out.
    constexpr int LOADER_REGISTERS = GATHERS ? 56 : 40;
    if (warp < 0) {
        release_registers<LOADER_REGISTERS>();
        Ring ring{base, 0, 1};
        for (u32 index = first_job; index < jobs.count() && (GATHERS || warp == -LOADERS / 32); index += job_step) {
            const Job job = next;
            next = jobs.at(index + job_step);
            load_job(ring, jobs, job, input, arranged, weights, gate, inputs, outputs);
        }
        commit_copies();
        wait_for_copies<0>();
        __syncwarp();
        meet_cluster();  // No block may end while the other can still signal it.
        return;
    }
    claim_registers<(3 * 168 - LOADER_REGISTERS) / 2>();
    Ring ring{base, 0, 0};
    Finisher<Output> finisher{{base + RESULTS_AT + warp * Results::BYTES, output, outputs, targets, first_token, watch}};
    float sums[128] = {};  // Without a value, NVRTC 12.4 waits after every product.
    // One more turn, on an empty tile, finishes the last job.
    for (u32 index = first_job; index < jobs.count() + job_step; index += job_step) {
        const Patch patch{all.slot(next.tile, 16 * warp + lane_index() % 16), next.first_output};
        const bool busy = __shfl_sync(~0u, next.tile.count, 0) > warp / 4 * 64;
        next = jobs.at(index + job_step);
        multiply_job(ring, sums, warp, busy ? panels : 0, patch, finisher);
        if (!busy && index < jobs.count()) pass_job(ring, panels);
    }
    finisher.report();
    meet_cluster();
}
