// output = after * activation(conv(before * input)), causal, for each channel within each sequence.
//
// Settings: Input, Before, After, Output, VEC, TAPS, BEFORE, AFTER, ACTIVATION. `taps` is `[channel][tap]`. A thread
// walks down VEC channels for half a span, with its taps and the last rows in registers.

constexpr int RUN = SPAN_ROWS / 2;

KERNEL __launch_bounds__(THREADS) run_conv(Output* __restrict__ output, const Input* __restrict__ input,
                                           const Before* __restrict__ before, const After* __restrict__ after,
                                           const float* __restrict__ taps, const Span* __restrict__ spans, u32 span_count,
                                           u32 width, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (Walk at(width / VEC); at.row < 2 * span_count; at.next()) {
        const Span span = spans[at.row / 2];
        const u32 first = span.first + at.row % 2 * RUN, end = min(span.end, first + RUN), column = at.column * VEC;
        if (first >= end) continue;
        const auto load_row = [&](float(&x)[VEC], u32 row) {
            load(x, input + (u64)row * width + column);
            if (BEFORE) multiply_by_stored(x, before + (u64)row * width + column);
        };
        float weights[TAPS][VEC], window[TAPS][VEC] = {};
        UNROLL for (int i = 0; i < TAPS; i++) load(weights[i], taps + (u64)column * TAPS + i * VEC);
        UNROLL for (int tap = 1; tap < TAPS; tap++)
            if (first + tap >= TAPS) load_row(window[tap], span.row_at(first + tap - TAPS));

        const u32 first_row = span.row_at(first);
        _Pragma("unroll 4") for (u32 row = first_row; row < first_row + (end - first); row++) {
            UNROLL for (int i = 0; i < (TAPS - 1) * VEC; i++) window[i / VEC][i % VEC] = window[i / VEC + 1][i % VEC];
            load_row(window[TAPS - 1], row);
            float values[VEC] = {};
            UNROLL for (int i = 0; i < TAPS * VEC; i++)
                values[i / TAPS] = fmaf(weights[i / VEC][i % VEC], window[i % TAPS][i / TAPS], values[i / TAPS]);
            UNROLL for (int i = 0; i < VEC; i++) values[i] = activate<ACTIVATION>(values[i]);
            if (AFTER) multiply_by_stored(values, after + (u64)row * width + column);
            store(output + (u64)row * width + column, values);
            watcher.see(magnitude(values), row);
        }
    }
    watcher.report();
}
