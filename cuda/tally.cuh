// What the kernels of the head share.
#pragma once
#include "common.cuh"

struct alignas(16) Tally {
    float max, sum, target, top;

    // Takes in the tally of later tokens.
    DEV void add(const Tally& later) {
        if (later.max > max) sum *= expf(max - later.max), max = later.max, top = later.top;
        sum = fmaf(later.sum, expf(later.max - max), sum);
        target += later.target;
    }
};

DEV Tally empty_tally() { return {minus_infinity(), 0, 0, 0}; }

// Over each run of LANES lanes, and without the target. A lane's `i`th logit is that of token `first + column_of(i)`, which
// grows with `i`.
template <int LANES, int N, class Column> DEV Tally tally_of(const float (&logits)[N], u32 first, Column column_of) {
    float top = minus_infinity(), sum = 0;
    UNROLL for (int i = 0; i < N; i++) top = fmaxf(top, logits[i]);
    top = warp_max<LANES>(top);
    u32 top_column = 1 << 30;
    UNROLL for (int i = N - 1; i >= 0; i--) {
        sum += fast_exp(logits[i] - top);
        if (logits[i] == top) top_column = column_of(i);
    }
    return {top, warp_sum<LANES>(sum), 0, (float)~warp_max<LANES>(~(first + top_column))};
}

DEV float soft_cap(float logit, float cap) { return cap * tanhf(logit / cap); }
