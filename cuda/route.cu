// Chooses CHOSEN of EXPERTS experts for each row, and writes their numbers in increasing order, then their weights.
//
// Settings: EXPERTS, CHOSEN, SOFTMAX, BIASED, NORMALISE; GROUPS and USED_GROUPS, which are 1 without groups. A warp takes
// a row, and lane `l` holds experts `l`, `l + 32` and so on.

constexpr int ITEMS = (EXPERTS + 31) / 32, GROUP_SIZE = EXPERTS / GROUPS, WARPS = THREADS / 32;

// Orders by score, then by lower index. It is never 0, which stands for "out of the running". NaN ranks as minus
// infinity, so the choice is valid whatever the logits are.
DEV u64 rank(float score, u32 index) {
    const u32 bits = __float_as_uint(score == score ? score + 0.0f : minus_infinity());
    return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~index;
}
DEV float score_of(u64 rank) {
    const u32 bits = rank >> 32;
    return __uint_as_float(bits >> 31 ? bits & 0x7fffffffu : ~bits);
}

// The highest of the warp's ranks for which `counts(item)` holds.
template <int N, class Counts> DEV u64 highest(const u64 (&ranks)[N], Counts counts) {
    u64 best = 0;
    UNROLL for (int item = 0; item < N; item++)
        if (counts(item) && ranks[item] > best) best = ranks[item];
    return warp_max(best);
}

DEV void keep_best_groups(u64 (&ranks)[ITEMS]) {
    constexpr int GROUP_ITEMS = (GROUPS + 31) / 32;
    const auto group_of = [](int item) -> u32 { return (item * 32 + lane_index()) / GROUP_SIZE; };
    u64 groups[GROUP_ITEMS] = {};
    for (u32 group = 0; group < GROUPS; group++) {
        const u64 best = highest(ranks, [&](int item) { return group_of(item) == group; });
        const u64 second = highest(ranks, [&](int item) { return group_of(item) == group && ranks[item] < best; });
        UNROLL for (int item = 0; item < GROUP_ITEMS; item++)
            if (item * 32u + lane_index() == group)
                groups[item] = rank(score_of(best) + (second ? score_of(second) : 0.0f), group);
    }
    bool kept[ITEMS] = {};
    u64 last = ~0ull;
    for (int turn = 0; turn < USED_GROUPS; turn++) {
        last = highest(groups, [&](int item) { return groups[item] < last; });
        UNROLL for (int item = 0; item < ITEMS; item++) kept[item] |= group_of(item) == ~(u32)last;
    }
    UNROLL for (int item = 0; item < ITEMS; item++) ranks[item] = kept[item] ? ranks[item] : 0;
}

KERNEL __launch_bounds__(THREADS) run_route(float* __restrict__ output, const float* __restrict__ logits,
                                            const float* __restrict__ bias, u32 rows, u32 kept, float threshold,
                                            float scale, Watch watch) {
    static_assert(CHOSEN <= USED_GROUPS * GROUP_SIZE && USED_GROUPS <= GROUPS);
    const int lane = lane_index();
    Watcher<OUTPUT> watcher(watch);
    for (u32 row = blockIdx.x * WARPS + threadIdx.x / 32; row < rows; row += gridDim.x * WARPS) {
        float weights[ITEMS], top = minus_infinity(), total = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const int expert = item * 32 + lane;
            weights[item] = expert < EXPERTS ? logits[(u64)row * EXPERTS + expert] : minus_infinity();
            top = fmaxf(top, weights[item]);
        }
        if (SOFTMAX) top = warp_max(top);
        UNROLL for (int item = 0; item < ITEMS; item++) {
            weights[item] = SOFTMAX ? expf(weights[item] - top) : 1.0f / (1.0f + expf(-weights[item]));
            total += weights[item];
        }
        if (SOFTMAX) total = warp_sum(total);
        u64 ranks[ITEMS];
        u32 largest = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const int expert = item * 32 + lane;
            if (SOFTMAX) weights[item] /= total;
            const float score = weights[item] + (BIASED && expert < EXPERTS ? bias[expert] : 0.0f);
            ranks[item] = expert < EXPERTS ? rank(score, expert) : 0;
            largest = max(largest, magnitude(score));
        }
        // Ranking would swallow a score that is not finite, so it is passed on in the weights.
        const bool sound = __ballot_sync(~0u, largest >= INFINITY_BITS) == 0;
        if (GROUPS > 1) keep_best_groups(ranks);

        u64 last = ~0ull;
        float least = 0;
        for (u32 turn = 0; turn < CHOSEN; turn++) {
            last = highest(ranks, [&](int item) { return ranks[item] < last; });
            if (turn == 0) least = threshold * score_of(last);
            UNROLL for (int item = 0; item < ITEMS; item++)
                if (turn >= kept && ranks[item] == last && score_of(last) < least) weights[item] = 0;
        }
        total = 0;
        UNROLL for (int item = 0; item < ITEMS; item++) total += ranks[item] >= last ? weights[item] : 0.0f;
        total = NORMALISE ? warp_sum(total) : 1.0f;
        if (total < 0x1p-14f) total = 0x1p-14f;

        float* slot = output + (u64)row * 2 * CHOSEN;
        UNROLL for (int item = 0; item < ITEMS; item++) {
            const u32 choices = __ballot_sync(~0u, ranks[item] >= last);
            if (ranks[item] >= last) {
                const int own = __popc(choices & ((1u << lane) - 1));
                const float weight = sound ? weights[item] / total * scale : __uint_as_float(0x7fffffffu);
                slot[own] = item * 32 + lane;
                slot[CHOSEN + own] = weight;
                watcher.see(magnitude(weight), row);
            }
            slot += __popc(choices);
        }
    }
    watcher.report();
}
