// Copies the slots' rows of BF16 into the order of the tiles, from where `product_hopper.cu` can have whole boxes copied.
// Each tile gets 128 rows, and those past its slots stay as they are.
#include "schedule.cuh"

using Chunk = Vector<bf16, 8>;

KERNEL __launch_bounds__(THREADS) run_arrange(Chunk* __restrict__ output, const Chunk* __restrict__ input,
                                              const ExpertTile* __restrict__ tiles, const u32* __restrict__ lists, u32 rows,
                                              u32 slots_a_row, u32 chunks) {
    const Tiles<true> all{tiles, lists, rows};
    for (Walk at(chunks); at.row < all.count() * TILE_ROWS; at.next()) {
        const u32 slot = all.slot(all.at(at.row / TILE_ROWS), at.row % TILE_ROWS);
        if (slot != NO_SLOT) output[(u64)at.row * chunks + at.column] = input[(u64)(slot / slots_a_row) * chunks + at.column];
    }
}
