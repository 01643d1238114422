// Cuts the experts' lists into tiles, on the device, so that the host need not wait for the routes. One warp runs.
#include "schedule.cuh"

KERNEL __launch_bounds__(THREADS) run_schedule(ExpertTile* __restrict__ tiles, const u32* __restrict__ counts, u32 experts) {
    static_assert(THREADS == 32);
    u32 total = 0;
    for (u32 base = 0; base < experts; base += 32) {
        const u32 expert = base + threadIdx.x, count = expert < experts ? counts[32 * expert] : 0;
        const u32 own = (count + TILE_ROWS - 1) / TILE_ROWS, end = total + warp_running_sum(own);
        for (u32 i = 0; i < own; i++)
            tiles[1 + end - own + i] = {expert, i * TILE_ROWS, min(count - i * TILE_ROWS, TILE_ROWS), 0};
        total = warp_max(end);
    }
    if (threadIdx.x == 0) tiles[0] = {0, 0, total, 0}, tiles[1 + total] = {};
}
