// output[r] = scale * input[sources[r]]: the embedding, and the selection of scored rows.
//
// Settings: Input, Output, VEC.

KERNEL __launch_bounds__(THREADS) run_gather(Output* __restrict__ output, const Input* __restrict__ input,
                                             const u32* __restrict__ sources, u32 rows, u32 width, float scale, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (Walk at(width / VEC); at.row < rows; at.next()) {
        float values[VEC];
        load(values, input + (u64)sources[at.row] * width + at.column * VEC);
        UNROLL for (int i = 0; i < VEC; i++) values[i] *= scale;
        store(output + (u64)at.row * width + at.column * VEC, values);
        watcher.see(magnitude(values), at.row);
    }
    watcher.report();
}
