// Finishes a dense product from the sums that cuBLASLt has left, whose rows are `pitch` apart:
//
//   output = activation(gate_sums + gate_bias) * (sums + bias), or output += that
//
// Settings: Sum, GateSum, Narrow, Output, VEC, BIAS, GATE_BIAS, ACCUMULATE; ACTIVATION, which is IDENTITY without a gate;
// IN_PLACE if `sums` is `output`. Where nothing changes, the kernel only reads, for the watch.

template <bool BIASED, class T>
DEV void load_sums(float (&values)[VEC], const T* sums, const float* bias, Watcher<SUMS>& watcher, u32 row) {
    load(values, sums);
    watcher.see(magnitude(values), row);
    if (BIASED) add_stored(values, bias);
}

KERNEL __launch_bounds__(THREADS) run_finish(Output* output, const Sum* sums, const float* bias, const GateSum* gate_sums,
                                             const float* gate_bias, u32 rows, u32 width, u32 pitch, Watch watch) {
    constexpr bool GATED = ACTIVATION != IDENTITY;
    Watcher<SUMS> sum_watcher(watch);
    Watcher<OUTPUT> watcher(watch);
    for (Walk at(width / VEC); at.row < rows; at.next()) {
        const u32 column = at.column * VEC;
        const u64 from = (u64)at.row * pitch + column, to = (u64)at.row * width + column;
        float values[VEC], gates[VEC];
        load_sums<BIAS>(values, sums + from, bias + column, sum_watcher, at.row);
        if (GATED) {
            load_sums<GATE_BIAS>(gates, gate_sums + from, gate_bias + column, sum_watcher, at.row);
            UNROLL for (int i = 0; i < VEC; i++)
                values[i] = activate<ACTIVATION>(rounded<Narrow>(gates[i])) * rounded<Narrow>(values[i]);
        }
        if (ACCUMULATE) add_stored(values, output + to);
        if (GATED || BIAS || !IN_PLACE) store(output + to, values);
        watcher.see(magnitude(values), at.row);
    }
    sum_watcher.report();
    watcher.report();
}
