// output = scale * x / sqrt(mean(x²) + epsilon) * weight * silu(gate) over each run of SIZE values, or output += that.
//
// Settings: Input, Gate, Output, SIZE, VEC, WEIGHTED, GATED, ACCUMULATE, WIDE_COPY. GROUP threads, a power of two, hold a
// run in registers, so the input is read once.

constexpr int ITEMS = (SIZE / VEC + GROUP - 1) / GROUP, RUNS = THREADS / GROUP;

DEV float group_sum(float value) {
    if (GROUP <= 32) return warp_sum<(GROUP < 32 ? GROUP : 32)>(value);
    static_assert(GROUP <= 32 || SHARED_BYTES >= THREADS / 32 * 4);
    float* warps = (float*)shared_memory();
    value = warp_sum(value);
    __syncthreads();  // The last run's sums have been read.
    if (lane_index() == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    float sum = 0;
    UNROLL for (int i = 0; i < GROUP / 32; i++) sum += warps[threadIdx.x / GROUP * (GROUP / 32) + i];
    return sum;
}

KERNEL __launch_bounds__(THREADS) run_norm(Output* __restrict__ output, float* __restrict__ wide_copy,
                                           const Input* __restrict__ input, const float* __restrict__ weight,
                                           const Gate* __restrict__ gate, u32 runs, u32 runs_a_row, float epsilon,
                                           float scale, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (u32 first = blockIdx.x * RUNS; first < runs; first += gridDim.x * RUNS) {
        const u32 run = first + threadIdx.x / GROUP;
        float values[ITEMS][VEC], squares = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const u32 column = (item * GROUP + threadIdx.x % GROUP) * VEC;
            if (run >= runs || column >= SIZE) continue;
            load(values[item], input + (u64)run * SIZE + column);
            UNROLL for (int i = 0; i < VEC; i++) squares = fmaf(values[item][i], values[item][i], squares);
        }
        const float factor = scale * inverse_root(group_sum(squares) / SIZE + epsilon);
        if (run >= runs) continue;
        u32 largest = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const u32 column = (item * GROUP + threadIdx.x % GROUP) * VEC;
            if (column >= SIZE) continue;
            const u64 index = (u64)run * SIZE + column;
            float(&x)[VEC] = values[item];
            UNROLL for (int i = 0; i < VEC; i++) x[i] *= factor;
            if (WEIGHTED) multiply_by_stored(x, weight + column);
            if (GATED) {
                float gates[VEC];
                load(gates, gate + index);
                UNROLL for (int i = 0; i < VEC; i++) x[i] *= activate<SILU>(gates[i]);
            }
            if (ACCUMULATE) add_stored(x, output + index);
            if (WIDE_COPY) {
                store(wide_copy + index, x);
                largest = max(largest, magnitude(x));
            }
            store(output + index, x);
            largest = max(largest, magnitude(x));
        }
        watcher.see(largest, run / runs_a_row);
    }
    watcher.report();
}
