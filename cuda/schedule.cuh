// The work of the experts, as `schedule.cu` lists it. Entry 0 has the number of tiles in `count`. The tiles follow, and
// then an empty one, for a kernel that takes them in pairs.
#pragma once
#include "common.cuh"

constexpr u32 TILE_ROWS = 128, NO_SLOT = ~0u;

// Entries `first` to `first + count` of an expert's list.
struct alignas(16) ExpertTile { u32 expert, first, count, padding; };

// A dense product has no schedule: its tiles take the rows in order, and a slot is a row.
template <bool LISTED> struct Tiles {
    const ExpertTile* tiles;
    const u32* lists;
    u32 rows;

    DEV u32 count() const { return LISTED ? tiles[0].count : (rows + TILE_ROWS - 1) / TILE_ROWS; }
    DEV ExpertTile at(u32 number) const {
        const u32 first = min(number * TILE_ROWS, rows);
        return LISTED ? tiles[1 + number] : ExpertTile{0, first, min(rows - first, TILE_ROWS), 0};
    }
    // NO_SLOT past the tile's end.
    DEV u32 slot(const ExpertTile& tile, u32 row) const {
        if (row >= tile.count) return NO_SLOT;
        return LISTED ? lists[(u64)tile.expert * rows + tile.first + row] : tile.first + row;
    }
};
