// The work of the experts, as `schedule.cu` lists it. Entry 0 has the number of tiles in `count`. The tiles follow, and
// then an empty one, for a kernel that takes them in pairs.
#pragma once
#include "common.cuh"

constexpr u32 TILE_ROWS = 128;

// Entries `first` to `first + count` of an expert's list.
struct alignas(16) ExpertTile { u32 expert, first, count, padding; };
