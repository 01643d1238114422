// In place: x = H · round(H · x), as a KV cache of type KIND would read it back.
//
// Settings: Value, KIND, BITS, ROTATION, and LEVELS, the values of IQ4_NL. A warp takes a run of whole blocks and whole
// rotations, and lane `l` holds value `l` of each block. The steps are the CPU's, in its order, because a last bit can
// change a code.

enum Kind { F16, BF16, Q8_0, SYMMETRIC, OFFSET, IQ4_NL };
constexpr int RUN = ROTATION > 32 ? ROTATION : 32, BLOCKS = RUN / 32, WARPS = THREADS / 32;

DEV void hadamard(float (&x)[BLOCKS]) {
    UNROLL for (int half = 1; half < ROTATION && half < 32; half *= 2)
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            const float other = __shfl_xor_sync(~0u, x[i], half);
            x[i] = lane_index() & half ? other - x[i] : x[i] + other;
        }
    UNROLL for (int half = 1; half < BLOCKS; half *= 2)
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            if (i & half) continue;
            const float low = x[i], high = x[i | half];
            x[i] = low + high, x[i | half] = low - high;
        }
    UNROLL for (int i = 0; i < BLOCKS; i++) x[i] *= 1.0f / sqrtf((float)ROTATION);
}

DEV float nearest_level(float x) {
    const float levels[16] = LEVELS;
    float nearest = levels[0];
    UNROLL for (int i = 1; i < 16; i++) nearest = fabsf(x - levels[i]) <= fabsf(x - nearest) ? levels[i] : nearest;
    return nearest;
}

DEV float round_block(float x) {
    if (KIND == F16) return rounded<f16>(x);
    if (KIND == BF16) return rounded<bf16>(x);
    constexpr float HALF = (1 << BITS) / 2;
    // The first value of the largest magnitude, with its sign.
    const float extreme = __shfl_sync(~0u, x, 31 - (u32)warp_max((u64)magnitude(x) << 32 | (31 - lane_index())));
    const float offset = KIND == OFFSET ? -warp_max(-x) : 0.0f;
    float step = KIND == OFFSET      ? (warp_max(x) - offset) / (2 * HALF - 1)
                 : KIND == SYMMETRIC ? -extreme / HALF
                 : KIND == IQ4_NL    ? -extreme / 127
                                     : fabsf(extreme) / 127;
    const float scaled = (x - offset) * (step == 0 ? 0.0f : 1.0f / step);
    const float code = KIND == OFFSET      ? floorf(scaled + 0.5f)
                       : KIND == SYMMETRIC ? fminf(floorf(scaled + 0.5f), HALF - 1)
                       : KIND == IQ4_NL    ? nearest_level(scaled)
                                           : roundf(scaled);
    if (KIND == IQ4_NL) {
        const float fit = warp_sum(x * x * x * code), spread = warp_sum(x * x * (code * code));
        step = spread == 0 ? 0.0f : fit / spread;
    }
    return rounded<f16>(step) * code + rounded<f16>(offset);
}

KERNEL __launch_bounds__(THREADS) run_round(Value* value, u32 runs, u32 width, Watch watch) {
    const u32 runs_a_row = (width + RUN - 1) / RUN;
    Watcher<OUTPUT> watcher(watch);
    for (u32 run = blockIdx.x * WARPS + threadIdx.x / 32; run < runs; run += gridDim.x * WARPS) {
        const u32 row = run / runs_a_row, first = run % runs_a_row * RUN + lane_index();
        Value* own = value + (u64)row * width + first;
        float x[BLOCKS];
        UNROLL for (int i = 0; i < BLOCKS; i++) x[i] = first + 32 * i < width ? widen(own[32 * i]) : 0.0f;
        hadamard(x);
        UNROLL for (int i = 0; i < BLOCKS; i++) x[i] = round_block(x[i]);
        hadamard(x);
        UNROLL for (int i = 0; i < BLOCKS; i++) {
            if (first + 32 * i >= width) continue;
            narrow(own + 32 * i, x[i]);
            watcher.see(magnitude(rounded<Value>(x[i])), row);
        }
    }
    watcher.report();
}
