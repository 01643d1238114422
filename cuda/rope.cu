// In place, on each head of SIZE values: the RMS norm, the rotation of PAIRS pairs from FIRST on, the temperature.
//
// Settings: Value, SIZE, FIRST, PAIRS, ADJACENT, NORMED, WEIGHTED, TEMPERED, and VEC, which cuts no pair's half. GROUP
// lanes, a power of two, hold a head. `table` is `[position][PAIRS cosines, then sines]`.

constexpr int ITEMS = (SIZE / VEC + GROUP - 1) / GROUP, HEADS = THREADS / GROUP;

// Rotates the values from `column` on. `normed(x, column)` loads others of the head as these were loaded.
template <class Normed> DEV void rotate(float (&x)[VEC], u32 column, const float* cosines, Normed normed) {
    const u32 place = column - FIRST;
    if constexpr (ADJACENT && VEC > 1) {
        UNROLL for (int i = 0; i < VEC; i += 2) {
            const float cosine = cosines[(place + i) / 2], sine = cosines[PAIRS + (place + i) / 2], u = x[i], v = x[i + 1];
            x[i] = u * cosine - v * sine;
            x[i + 1] = v * cosine + u * sine;
        }
    } else {
        const bool second = ADJACENT ? place % 2 : place >= PAIRS;
        const u32 distance = ADJACENT ? 1 : PAIRS, pair = ADJACENT ? place / 2 : place - (second ? PAIRS : 0);
        float partner[VEC], cosine[VEC], sine[VEC];
        normed(partner, second ? column - distance : column + distance);
        load(cosine, cosines + pair);
        load(sine, cosines + PAIRS + pair);
        UNROLL for (int i = 0; i < VEC; i++) x[i] = x[i] * cosine[i] + (second ? partner[i] : -partner[i]) * sine[i];
    }
}

KERNEL __launch_bounds__(THREADS) run_rope(Value* value, const float* __restrict__ weight, const float* __restrict__ table,
                                           const float* __restrict__ temperatures, const u32* __restrict__ positions,
                                           u32 heads, u32 heads_a_row, float epsilon, Watch watch) {
    Watcher<OUTPUT> watcher(watch);
    for (u32 first = blockIdx.x * HEADS; first < heads; first += gridDim.x * HEADS) {
        const u32 head = first + threadIdx.x / GROUP, row = head / heads_a_row;
        Value* own = value + (u64)head * SIZE;
        const auto column_of = [](int item) -> u32 { return (item * GROUP + threadIdx.x % GROUP) * VEC; };
        const auto exists = [&](int item) { return head < heads && column_of(item) < SIZE; };
        const auto turns = [&](int item) { return column_of(item) - FIRST < 2 * PAIRS; };

        float values[ITEMS][VEC], squares = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (!exists(item)) continue;
            load(values[item], own + column_of(item));
            UNROLL for (int i = 0; i < VEC; i++) squares = fmaf(values[item][i], values[item][i], squares);
        }
        const u32 position = head < heads ? positions[watch.token_row(row)] : 0;
        float factor = NORMED ? inverse_root(warp_sum<GROUP>(squares) / SIZE + epsilon) : 1.0f;
        if (TEMPERED) factor *= temperatures[position];
        const auto scale = [&](float(&x)[VEC], u32 column) {
            UNROLL for (int i = 0; i < VEC; i++) x[i] *= factor;
            if (WEIGHTED) multiply_by_stored(x, weight + column);
        };
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (!exists(item)) continue;
            scale(values[item], column_of(item));
            if (!turns(item)) continue;
            rotate(values[item], column_of(item), table + (u64)position * 2 * PAIRS, [&](float(&x)[VEC], u32 column) {
                load(x, own + column);
                scale(x, column);
            });
        }
        __syncwarp();  // Every partner has been read.
        UNROLL for (int item = 0; item < ITEMS; item++) {
            if (!exists(item)) continue;
            if (NORMED || TEMPERED || turns(item)) store(own + column_of(item), values[item]);
            watcher.see(magnitude(values[item]), row);
        }
    }
    watcher.report();
}
