// Adds the tallies that `product_hopper.cu` has left for a slab of the vocabulary, `[row][count]`, to each row's own.
//
// They are added one by one, so the size of a slab does not change the bits. The slab at token 0 starts the tally.
#include "tally.cuh"

KERNEL __launch_bounds__(THREADS) run_merge(Tally* __restrict__ tallies, const Tally* __restrict__ parts, u32 rows, u32 count,
                                            u32 first_token) {
    for (Walk at(1); at.row < rows; at.next()) {
        Tally tally = first_token == 0 ? empty_tally() : tallies[at.row];
        _Pragma("unroll 8") for (u32 i = 0; i < count; i++) tally.add(Tally(parts[(u64)at.row * count + i]));
        tallies[at.row] = tally;
    }
}
