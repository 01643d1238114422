// Lists, for each expert of a slab, the slots (row * chosen + j) that chose it.
//
// `counts` has a cache line for each expert and starts as zeros; `lists` is `[expert][rows]`, since a row chooses an
// expert once at most. The order within a list varies from run to run, and no result depends on it.

KERNEL __launch_bounds__(THREADS) run_sort(u32* __restrict__ lists, u32* __restrict__ counts,
                                           const float* __restrict__ routes, u32 rows, u32 chosen, u32 first_expert,
                                           u32 experts) {
    for (Walk at(chosen); at.row < rows; at.next()) {
        const u32 expert = (u32)routes[(u64)at.row * 2 * chosen + at.column] - first_expert;
        if (expert < experts) lists[(u64)expert * rows + atomicAdd(counts + 32 * expert, 1u)] = at.row * chosen + at.column;
    }
}
