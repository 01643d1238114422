// Adds one step of the vocabulary to each row's tally: logits = cap * tanh((sums + bias) / cap).
//
// Settings: STEP, the most tokens of a step; BIASED; CAPPED. A warp holds a row's step in registers. The rows of `sums`
// are `pitch` apart, a multiple of 4. The step that starts at token 0 starts the tally.
#include "tally.cuh"

constexpr int ITEMS = STEP / 128, WARPS = THREADS / 32;

KERNEL __launch_bounds__(THREADS, 2) run_tally(Tally* __restrict__ tallies, const float* __restrict__ sums,
                                               const float* __restrict__ bias, const u32* __restrict__ targets, u32 rows,
                                               u32 first_token, u32 tokens, u32 pitch, float cap, Watch watch) {
    const u32 own = lane_index() * 4;
    Watcher<SUMS> watcher(watch);
    for (u32 row = blockIdx.x * WARPS + threadIdx.x / 32; row < rows; row += gridDim.x * WARPS) {
        const float* from = sums + (u64)row * pitch;
        const auto biased = [&](float sum, u32 column) { return BIASED ? sum + bias[first_token + column] : sum; };
        const auto capped = [&](float logit) { return CAPPED ? soft_cap(logit, cap) : logit; };
        const auto column_of = [](int i) { return i / 4 * 128 + i % 4; };
        float logits[4 * ITEMS];
        UNROLL for (int i = 0; i < 4 * ITEMS; i += 4)
            if (own + column_of(i) < tokens) load(*(float(*)[4])(logits + i), from + own + column_of(i));
        u32 largest = 0;
        UNROLL for (int i = 0; i < 4 * ITEMS; i++) {
            if (own + column_of(i) < tokens) {
                logits[i] = biased(logits[i], own + column_of(i));
                largest = max(largest, magnitude(logits[i]));
                logits[i] = capped(logits[i]);
            } else {
                logits[i] = minus_infinity();
            }
        }
        watcher.see(largest, row);
        Tally step = tally_of<32>(logits, first_token + own, column_of);
        if (own != 0) continue;

        const u32 target = targets[row] - first_token;
        if (target < tokens) step.target = capped(biased(from[target], target));
        Tally tally = first_token == 0 ? empty_tally() : tallies[row];
        tally.add(step);
        tallies[row] = tally;
    }
    watcher.report();
}
