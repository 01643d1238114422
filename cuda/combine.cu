// output[row] += weight[j] * products[row][j] for j in order, over the slots whose experts are in the slab.
//
// Settings: Product, CHOSEN, VEC. Each sum is rounded to F32, so the size of a slab does not change the bits.

KERNEL __launch_bounds__(THREADS) run_combine(float* __restrict__ output, const Product* __restrict__ products,
                                              const float* __restrict__ routes, u32 rows, u32 width, u32 first_expert,
                                              u32 experts, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (Walk at(width / VEC); at.row < rows; at.next()) {
        const float* route = routes + (u64)at.row * 2 * CHOSEN;
        const auto in_slab = [&](int j) { return (u32)route[j] - first_expert < experts; };
        bool touched = false;
        UNROLL for (int j = 0; j < CHOSEN; j++) touched |= in_slab(j);
        if (!touched) continue;
        float* own = output + (u64)at.row * width + at.column * VEC;
        float values[VEC], product[VEC];
        load(values, own);
        UNROLL for (int j = 0; j < CHOSEN; j++) {
            if (!in_slab(j)) continue;
            load(product, products + ((u64)at.row * CHOSEN + j) * width + at.column * VEC);
            UNROLL for (int i = 0; i < VEC; i++) values[i] = fmaf(route[CHOSEN + j], product[i], values[i]);
        }
        store(own, values);
        watcher.see(magnitude(values), at.row);
    }
    watcher.report();
}
