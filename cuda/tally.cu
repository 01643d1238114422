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
        float logits[ITEMS][4], top = minus_infinity();
        UNROLL for (int item = 0; item < ITEMS; item++)
            if (item * 128 + own < tokens) load(logits[item], from + item * 128 + own);
        u32 largest = 0;
        UNROLL for (int i = 0; i < 4 * ITEMS; i++) {
            const u32 column = i / 4 * 128 + own + i % 4;
            float& logit = logits[i / 4][i % 4];
            if (column < tokens) {
                logit = biased(logit, column);
                largest = max(largest, magnitude(logit));
                logit = capped(logit);
            } else {
                logit = minus_infinity();
            }
            top = fmaxf(top, logit);
        }
        watcher.see(largest, row);
        top = warp_max(top);
        float sum = 0;
        u32 top_column = STEP;
        UNROLL for (int i = 4 * ITEMS - 1; i >= 0; i--) {
            sum += fast_exp(logits[i / 4][i % 4] - top);
            if (logits[i / 4][i % 4] == top) top_column = i / 4 * 128 + i % 4;
        }
        sum = warp_sum(sum);
        top_column = ~warp_max(~(top_column + own));
        if (own != 0) continue;

        Tally tally = first_token == 0 ? Tally{minus_infinity(), 0, 0, 0} : tallies[row];
        if (top > tally.max) tally = {top, tally.sum * expf(tally.max - top), tally.target, (float)(first_token + top_column)};
        tally.sum = fmaf(sum, expf(top - tally.max), tally.sum);
        const u32 target = targets[row] - first_token;
        if (target < tokens) tally.target = capped(biased(from[target], target));
        tallies[row] = tally;
    }
    watcher.report();
}
