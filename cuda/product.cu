// The products of routed experts, fused with the gather and the activation. For each slot s of expert e:
//
//   output[s] = activation(input[s / SLOTS_A_ROW] · gate[e]ᵀ) * (input[s / SLOTS_A_ROW] · weights[e]ᵀ)
//
// Settings: Operand, SPLIT, Output, STAGES; ACTIVATION, which is IDENTITY without a gate; VEC, which divides `outputs`;
// WHOLE if a chunk divides `inputs`, and RAGGED unless a panel does; CHOSEN, the slots of a row; FINAL if `output` is the
// operation's own; ROUTED, unless the product is dense; FEW for at most 32 outputs and no gate.
//
// A block takes 128 slots of one expert and 256 rows of weights at a time, through a ring of asynchronous copies, and a
// warp takes 64 of each; with FEW, 16 slots and all the weights. With a gate, a warp's rows are 32 of each matrix, so the
// two sums meet in registers. Sums run over the inputs in one fixed order: a slot's result does not depend on which others
// share its tile. Rows of the tiles that lie past the slots or the outputs are never loaded, and their sums are never
// looked at.
#include "schedule.cuh"
#include "tile.cuh"

constexpr bool GATED = ACTIVATION != IDENTITY;
// The warps side by side, and a warp's fragments of slots and of weights. Split operands leave registers for fewer.
constexpr int ACROSS = FEW ? 1 : 4, HEIGHT = ACROSS, WIDTH = FEW || (SPLIT && !GATED) ? 2 : 4;
constexpr int WARP_OUTPUTS = (GATED ? 8 : 16) * WIDTH, TILE_OUTPUTS = ACROSS * WARP_OUTPUTS, STEPS = PANEL / 16;
constexpr int SLOTS_A_ROW = FINAL ? CHOSEN : 1;
using Inputs = Tile<TILE_ROWS, PANEL>;
using Weights = Tile<16 * WIDTH * ACROSS, PANEL>;
constexpr int STAGE_BYTES = Inputs::BYTES + Weights::BYTES;
static_assert(THREADS == 256 && STAGES >= 2 && SHARED_BYTES >= STAGES * STAGE_BYTES);

DEV Inputs inputs_of(int stage) { return {shared_memory() + stage * STAGE_BYTES}; }
DEV Weights weights_of(int stage) { return {shared_memory() + stage * STAGE_BYTES + Inputs::BYTES}; }

// A warp's operands for 16 inputs.
struct Step {
    Fragment<LEFT> slots[HEIGHT];
    Fragment<RIGHT> weights[WIDTH];

    DEV void load(int stage, int step) {
        const int warp = threadIdx.x / 32;
        UNROLL for (int i = 0; i < 4; i++) {
            if (i < HEIGHT) slots[i] = inputs_of(stage).fragment<LEFT>((warp / ACROSS * HEIGHT + i) * 16, step * 16);
            if (i < WIDTH) weights[i] = weights_of(stage).fragment<RIGHT>((warp % ACROSS * WIDTH + i) * 16, step * 16);
        }
    }
    DEV void add_to(Sums (&sums)[HEIGHT][WIDTH]) const {
        UNROLL for (int i = 0; i < HEIGHT * WIDTH; i++) multiply(sums[i / WIDTH][i % WIDTH], slots[i / WIDTH], weights[i % WIDTH]);
    }
};

// Runs through `panels` panels of inputs. `fetch(panel, stage)` commits one group of copies.
template <class Fetch> DEV void multiply_panels(Sums (&sums)[HEIGHT][WIDTH], int panels, bool busy, Fetch fetch) {
    UNROLL for (int stage = 0; stage < STAGES; stage++) fetch(stage, stage);
    wait_for_copies<STAGES - 1>();
    __syncthreads();
    // With 16-bit operands there are registers to load each step during the one before.
    constexpr bool AHEAD = OPERAND_BYTES == 2;
    Step steps[AHEAD ? 2 : 1];
    if (AHEAD) steps[0].load(0, 0);
    for (int panel = 0, stage = 0; panel < panels; panel++) {
        if (busy && AHEAD) {
            UNROLL for (int step = 0; step < STEPS - 1; step++) {
                steps[AHEAD * (step + 1) % 2].load(stage, step + 1);
                steps[AHEAD * step % 2].add_to(sums);
            }
        } else if (busy) {
            _Pragma("unroll 1") for (int step = 0; step < STEPS; step++) steps[0].load(stage, step), steps[0].add_to(sums);
        }
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // The next stage has arrived, and this one has been read.
        const int next = stage + 1 == STAGES ? 0 : stage + 1;
        if (AHEAD && busy) {
            steps[0].load(next, 0);
            steps[AHEAD].add_to(sums);
        }
        fetch(panel + STAGES, stage);
        stage = next;
    }
    __syncthreads();  // The last load ahead is over before the next tile's copies start.
}

KERNEL __launch_bounds__(THREADS) run_product(Output* __restrict__ output, const Operand* __restrict__ input,
                                              const Operand* __restrict__ weights, const Operand* __restrict__ gate,
                                              const ExpertTile* __restrict__ tiles, const u32* __restrict__ lists, u32 rows,
                                              u32 inputs, u32 outputs, u64 expert_values, Watch watch) {
    const Tiles<ROUTED> all{tiles, lists, rows};
    const u32 lane = lane_index(), warp = threadIdx.x / 32, across = (outputs + TILE_OUTPUTS - 1) / TILE_OUTPUTS;
    const u32 own_row = threadIdx.x / 8, own_input = threadIdx.x % 8 * CHUNK, jobs = all.count() * across;
    // Each 32 rows of weights are permuted so that a lane ends with 8 neighbouring outputs, which it stores at once.
    const u32 own_output = own_row % 8 / 2 * 8 + own_row / 8 * 2 + own_row % 2;
    Watcher<SUMS> sum_watcher(watch);
    Watcher<OUTPUT> watcher(watch);

    for (u32 job = blockIdx.x; job < jobs; job += gridDim.x) {
        const ExpertTile tile = all.at(job / across);
        const u32 first_output = job % across * TILE_OUTPUTS;
        u32 sources[4];
        UNROLL for (int i = 0; i < 4; i++) sources[i] = all.slot(tile, own_row + 32 * i);
        const u64 first_weight = tile.expert * expert_values + (u64)(first_output + own_output) * inputs;
        const int outputs_left = outputs - first_output - own_output;

        const auto fetch = [&](u32 panel, int stage) {
            const u32 column = panel * PANEL + own_input;
            const auto fill = [&](Operand* to, const Operand* row) {
                fill_chunk<WHOLE>(to, RAGGED ? (int)(inputs - column) : CHUNK, [&](int i) { return row + column + i; });
            };
            if (panel * PANEL < inputs) {
                UNROLL for (int i = 0; i < 4; i++)
                    if (sources[i] != NO_SLOT)
                        fill(inputs_of(stage).at(32 * i, 0, own_row, own_input), input + (u64)(sources[i] / SLOTS_A_ROW) * inputs);
                UNROLL for (int i = 0; i < WIDTH * ACROSS / 2; i++) {
                    const int row = (GATED ? i / 2 : i) * 32;
                    const Operand* matrix = GATED && i % 2 ? gate : weights;
                    if (row < outputs_left)
                        fill(weights_of(stage).at(32 * i, 0, own_row, own_input), matrix + first_weight + (u64)row * inputs);
                }
            }
            commit_copies();
        };
        const u32 warp_row = warp / ACROSS * HEIGHT * 16, warp_output = first_output + warp % ACROSS * WARP_OUTPUTS;
        Sums sums[HEIGHT][WIDTH];
        multiply_panels(sums, (inputs + PANEL - 1) / PANEL, warp_row < tile.count && warp_output < outputs, fetch);

        UNROLL for (int line = 0; line < 2 * HEIGHT; line++) {
            const u32 slot = all.slot(tile, warp_row + line * 8 + lane / 4);
            if (slot == NO_SLOT || warp_output >= outputs) continue;
            // Output `i` of this lane's eight among the warp's first or second 32 rows of weights.
            const auto sum = [&](int half, int i) { return sums[line / 2][2 * half + i / 4].at[i / 2 % 2 * 4 + line % 2 * 2 + i % 2]; };
            u32 largest_sum = 0, largest = 0;
            UNROLL for (int first = 0; first < WARP_OUTPUTS / 4; first += VEC) {
                const u32 column = warp_output + first / 8 * 32 + lane % 4 * 8 + first % 8;
                if (column >= outputs) continue;
                float values[VEC];
                UNROLL for (int i = 0; i < VEC; i++) {
                    values[i] = sum(first / 8, first % 8 + i);
                    largest_sum = max(largest_sum, magnitude(values[i]));
                    if (!GATED) continue;
                    const float gating = sum(1, first % 8 + i);
                    largest_sum = max(largest_sum, magnitude(gating));
                    values[i] = activate<ACTIVATION>(rounded<Operand>(gating)) * rounded<Operand>(values[i]);
                }
                store(output + (u64)slot * outputs + column, values);
                largest = max(largest, magnitude(values));
            }
            sum_watcher.see(largest_sum, slot / CHOSEN);
            if (FINAL) watcher.see(largest, slot / CHOSEN);
        }
    }
    sum_watcher.report();
    if (FINAL) watcher.report();
}
