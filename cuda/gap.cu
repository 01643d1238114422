// Adds one step of the vocabulary to each row's gap: Σ exp(base - max) * (base - tested), over the two heads' logits.
//
// The base's tally has taken this step already, and gives the maximum. A warp takes a row. A head without a bias has a
// null one, and one without a cap has 0. The step that starts at token 0 starts the gap.
#include "tally.cuh"

constexpr int WARPS = THREADS / 32;

struct Gap { float max, sum; };

DEV float logit_of(float sum, const float* bias, u32 token, float cap) {
    const float logit = bias ? sum + bias[token] : sum;
    return cap != 0 ? soft_cap(logit, cap) : logit;
}

KERNEL __launch_bounds__(THREADS) run_gap(Gap* __restrict__ gaps, const Tally* __restrict__ base_tallies,
                                          const float* __restrict__ tested_sums, const float* __restrict__ tested_bias,
                                          float tested_cap, const float* __restrict__ base_sums,
                                          const float* __restrict__ base_bias, float base_cap, u32 rows, u32 first_token,
                                          u32 tokens, u32 pitch) {
    for (u32 row = blockIdx.x * WARPS + threadIdx.x / 32; row < rows; row += gridDim.x * WARPS) {
        const float top = base_tallies[row].max;
        float sum = 0;
        for (u32 first = lane_index() * 4; first < tokens; first += 128) {
            float tested[4], base[4];
            load(tested, tested_sums + (u64)row * pitch + first);
            load(base, base_sums + (u64)row * pitch + first);
            UNROLL for (int i = 0; i < 4; i++) {
                if (first + i >= tokens) break;
                const float logit = logit_of(base[i], base_bias, first_token + first + i, base_cap);
                const float difference = logit - logit_of(tested[i], tested_bias, first_token + first + i, tested_cap);
                sum = fmaf(fast_exp(logit - top), difference, sum);
            }
        }
        sum = warp_sum(sum);
        if (lane_index() == 0) gaps[row] = {top, first_token == 0 ? sum : fmaf(gaps[row].sum, expf(gaps[row].max - top), sum)};
    }
}
