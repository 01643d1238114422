// output = function(first, second), or output += that.
//
// Settings: First, Second, Output, VEC, ACCUMULATE, ACTIVATION, FUNCTION, and ONE_SECOND if one value of `second` serves
// a whole row. For SCALE, `second` is the constant.

enum Function { GATED, SIGMOID_GATE, SUM, SCALE };

KERNEL __launch_bounds__(THREADS) run_pointwise(Output* output, const First* first, const Second* second, u32 rows,
                                                u32 width, float factor, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (Walk at(width / VEC); at.row < rows; at.next()) {
        const u64 index = (u64)at.row * width + at.column * VEC;
        float values[VEC], others[ONE_SECOND ? 1 : VEC];
        load(values, first + index);
        load(others, second + (FUNCTION == SCALE ? 0 : ONE_SECOND ? at.row : index));
        UNROLL for (int i = 0; i < VEC; i++) {
            const float other = others[ONE_SECOND ? 0 : i];
            if (FUNCTION == SUM) values[i] = (values[i] + other) * factor;
            else values[i] = activate<ACTIVATION>(values[i]) * (FUNCTION == SIGMOID_GATE ? sigmoid(other) : other);
        }
        if (ACCUMULATE) add_stored(values, output + index);
        store(output + index, values);
        watcher.see(magnitude(values), at.row);
    }
    watcher.report();
}
