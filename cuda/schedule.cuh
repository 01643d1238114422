// The work of `experts.cu`, as `schedule.cu` lists it. Entry 0 has the number of tiles in `count`, and the tiles follow.
#pragma once
#include "common.cuh"

constexpr u32 TILE_ROWS = 128;

// Entries `first` to `first + count` of an expert's list.
struct alignas(16) ExpertTile { u32 expert, first, count, padding; };
