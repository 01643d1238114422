// Causal flash attention: output = softmax(scale * q · k) · v, with grouped query heads and an optional window.
//
//   queries      [row][head][KEY_SIZE + SHARED_SIZE]
//   keys         [row][key head][KEY_SIZE], each followed by shared_keys [row][SHARED_SIZE]
//   values       [row][key head][VALUE_SIZE]
//   output       [row][head][VALUE_SIZE]
//
// Settings: Operand, SPLIT, the three sizes, KEYS and SLICE. A warp takes 16 queries of a span, and its block walks their
// keys KEYS at a time, counted from position 0, for SLICE values of one head. Grid: (span, part of it, head of a group) by
// (key head, slice), so that blocks which share keys run together.
//
// Rows past the end of the span repeat its last row and are masked. A NaN among the values also reaches the earlier
// queries of its tile, as 0 * NaN; it has been reported by then.
#include "tile.cuh"

constexpr int QUERY_SIZE = KEY_SIZE + SHARED_SIZE, DEPTH = (QUERY_SIZE + 15) / 16 * 16;
constexpr int QUERIES = THREADS / 2, PARTS = SPAN_ROWS / QUERIES, SLICES = (VALUE_SIZE + SLICE - 1) / SLICE;
constexpr bool WHOLE_KEYS = KEY_SIZE % CHUNK == 0 && SHARED_SIZE % CHUNK == 0, WHOLE_VALUES = VALUE_SIZE % CHUNK == 0;
constexpr bool QUERIES_IN_REGISTERS = OPERAND_BYTES == 2 && DEPTH / 4 + SLICE / 2 <= 128;

using Queries = Tile<QUERIES, DEPTH>;
using Keys = Tile<KEYS, DEPTH>;
using Values = Tile<KEYS, SLICE>;
using Results = Tile<QUERIES, SLICE>;
static_assert(SHARED_BYTES >= Queries::BYTES + Keys::BYTES + Values::BYTES && SHARED_BYTES >= Results::BYTES);

// The running softmax of one query, shared by four lanes. `total` and `largest` are each lane's own.
struct Softmax {
    float top = minus_infinity(), total = 0, largest = 0;

    // Turns the scores of this query, which is the lane's `half`th, into weights, and shrinks its results to match.
    DEV void advance(Sums (&scores)[KEYS / 16], Sums (&results)[SLICE / 16], int half, float scale) {
        const auto own = [&](Sums* sums, int i) -> float& { return sums[i / 4].at[i / 2 % 2 * 4 + half * 2 + i % 2]; };
        const float before = top;
        UNROLL for (int i = 0; i < KEYS / 4; i++) top = fmaxf(top, own(scores, i));
        top = warp_max<4>(top);
        // A window may have hidden every key so far.
        const float base = top == minus_infinity() ? 0.0f : top, shrink = fast_exp2((before - base) * scale);
        total *= shrink;
        UNROLL for (int i = 0; i < KEYS / 4; i++) total += own(scores, i) = fast_exp2((own(scores, i) - base) * scale);
        UNROLL for (int i = 0; i < SLICE / 4; i++) own(results, i) *= shrink;
    }
};

KERNEL __launch_bounds__(THREADS) run_attention(Operand* __restrict__ output, const Operand* __restrict__ queries,
                                                const Operand* __restrict__ keys, const Operand* __restrict__ shared_keys,
                                                const Operand* __restrict__ values, const Span* __restrict__ spans, u32 heads,
                                                u32 key_heads, u32 window, float scale, Watch watch) {
    const u32 group = heads / key_heads, key_head = blockIdx.y / SLICES, head = key_head * group + blockIdx.x % group;
    const Span span = spans[blockIdx.x / group / PARTS];
    const u32 first = span.first + blockIdx.x / group % PARTS * QUERIES, last = min(span.end, first + QUERIES) - 1;
    if (first >= span.end) return;
    const int warp_top = threadIdx.x / 32 * 16, first_value = blockIdx.y % SLICES * SLICE;
    const u32 warp_first = first + warp_top;
    const auto row_at = [&](u32 position) -> u64 { return span.row_at(min(position, last)); };
    scale *= LOG2_E;

    const Queries query_tile{shared_memory()};
    const Keys key_tile{query_tile.bytes + Queries::BYTES};
    const Values value_tile{key_tile.bytes + Keys::BYTES};
    const auto fetch_keys = [&](u32 key) {
        key_tile.fill<WHOLE_KEYS>(QUERY_SIZE, [&](int row, int column) {
            if (SHARED_SIZE > 0 && column >= KEY_SIZE) return shared_keys + row_at(key + row) * SHARED_SIZE + (column - KEY_SIZE);
            return keys + (row_at(key + row) * key_heads + key_head) * KEY_SIZE + column;
        });
        commit_copies();
    };
    query_tile.fill<WHOLE_KEYS>(QUERY_SIZE, [&](int row, int column) {
        return queries + (row_at(first + row) * heads + head) * QUERY_SIZE + column;
    });
    const u32 first_key = first < window ? 0 : (first - window + 1) / KEYS * KEYS;
    fetch_keys(first_key);
    wait_for_copies<0>();
    __syncthreads();
    Fragment<LEFT> held[QUERIES_IN_REGISTERS ? DEPTH / 16 : 1];
    if (QUERIES_IN_REGISTERS) UNROLL for (int step = 0; step < DEPTH / 16; step++) held[step] = query_tile.fragment<LEFT>(warp_top, step * 16);

    Sums results[SLICE / 16];
    Softmax softmax[2];
    for (u32 key = first_key; key <= last; key += KEYS) {
        value_tile.fill<WHOLE_VALUES>(VALUE_SIZE % SLICE == 0 ? SLICE : VALUE_SIZE - first_value, [&](int row, int column) {
            return values + (row_at(key + row) * key_heads + key_head) * VALUE_SIZE + first_value + column;
        });
        commit_copies();
        const bool busy = warp_first <= last && key < warp_first + 16;
        Sums scores[KEYS / 16];
        if (busy) {
            UNROLL for (int step = 0; step < DEPTH / 16; step++) {
                const auto query = QUERIES_IN_REGISTERS ? held[step] : query_tile.fragment<LEFT>(warp_top, step * 16);
                UNROLL for (int j = 0; j < KEYS / 16; j++) multiply(scores[j], query, key_tile.fragment<RIGHT>(j * 16, step * 16));
            }
        }
        wait_for_copies<0>();
        __syncthreads();  // The values have arrived, and the keys have been read.
        if (key + KEYS <= last) fetch_keys(key + KEYS);
        if (busy) {
            const auto look = [&](auto counts) {
                UNROLL for (int i = 0; i < KEYS / 2; i++) {
                    float &score = scores[i / 8].at[i % 8], &largest = softmax[i / 2 % 2].largest;
                    if (counts(i)) largest = fmaxf(largest, fabsf(score));
                    else score = minus_infinity();
                }
            };
            // A key after the query wraps to a distance that no window reaches.
            const auto distance = [&](int i) -> u32 { return warp_first + Sums::row_of(i) - (key + i / 8 * 16 + Sums::column_of(i % 8)); };
            if (key + KEYS - 1 <= warp_first && warp_first + 15 - key < window) look([](int) { return true; });
            else look([&](int i) { return distance(i) < window; });
            UNROLL for (int half = 0; half < 2; half++) softmax[half].advance(scores, results, half, scale);
            UNROLL for (int step = 0; step < KEYS / 16; step++) {
                const Fragment<LEFT> weights = scores[step].operand();
                UNROLL for (int j = 0; j < SLICE / 16; j++) multiply(results[j], weights, value_tile.fragment<RIGHT, true>(step * 16, j * 16));
            }
        }
        wait_for_copies<0>();
        __syncthreads();  // The next keys have arrived, and the values have been read.
    }

    Watcher<SUMS> score_watcher(watch);
    float inverses[2];
    UNROLL for (int half = 0; half < 2; half++) {
        const float total = warp_sum<4>(softmax[half].total);
        const u32 position = warp_first + Sums::row_of(2 * half);
        // `fmaxf` has dropped any NaN among the scores, but the total has not.
        if (position <= last) score_watcher.see(magnitude(total == total ? softmax[half].largest : total), span.row_at(position));
        inverses[half] = 1.0f / total;
    }
    score_watcher.report();

    // Each warp passes its rows through shared memory, to store 16 bytes a lane.
    const Results result_tile{shared_memory()};
    UNROLL for (int j = 0; j < SLICE / 16; j++) {
        UNROLL for (int i = 0; i < 8; i++) results[j].at[i] *= inverses[i / 2 % 2];
        result_tile.put(warp_top, j * 16, results[j].operand());
    }
    __syncwarp();
    constexpr int VEC = WHOLE_VALUES ? CHUNK : 1;
    Watcher<OUTPUT> watcher(watch);
    for (u32 i = lane_index(); i < 16 * SLICE / VEC; i += 32) {
        const u32 row = warp_top + i / (SLICE / VEC), column = i % (SLICE / VEC) * VEC;
        if (first + row > last || first_value + column >= VALUE_SIZE) continue;
        float part[VEC];
        load(part, result_tile.at(row, column));
        store(output + (row_at(first + row) * heads + head) * VALUE_SIZE + first_value + column, part);
        watcher.see(magnitude(part), row_at(first + row));
    }
    watcher.report();
}
