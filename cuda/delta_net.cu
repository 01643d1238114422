// The gated delta rule, 32 positions at a time on tensor cores. With γ the running sum of the log decays in a round,
// Γ[i][j] = exp(γ[i] - γ[j]) for j <= i, and Q and K normalised:
//
//   N = the strictly lower triangle of diag(β) (K Kᵀ ⊙ Γ)        Δ = (I + N)⁻¹ diag(β) (V - diag(exp γ) K S)
//   O = diag(exp γ) Q S + (Q Kᵀ ⊙ Γ) Δ                           S = exp(γ[31]) S + Kᵀ diag(exp(γ[31] - γ)) Δ
//
// Settings: Operand, SPLIT, Mixed, Output, SIZE, STAGES. A block takes one sequence from position 0, its prefix included,
// and 16 columns of one value head for each of its warps. Grid: (sequence, head, slice of the head).
//
// Everything is computed transposed, so that a warp's columns of S stay in its registers, in F32, and each product's
// result is the next one's left operand. Q and K are multiplied as stored; their norms join the other factors. γ and the
// inverse are computed in F32, and no exponent is positive.
#include "tile.cuh"

constexpr int ROUND = 32, WARPS = THREADS / 32, SLICE = 16 * WARPS, SLICES = (SIZE + SLICE - 1) / SLICE;
constexpr int DEPTH = (SIZE + 15) / 16 * 16;
using Heads = Tile<ROUND, DEPTH>;
using Values = Tile<ROUND, SLICE>;
using Square = Tile<ROUND, ROUND>;

struct Factors {
    // The padding keeps a column out of one bank.
    float key_products[ROUND][ROUND + 4], query_products[ROUND][ROUND + 4];
    float query_squares[ROUND], gamma[ROUND], beta[ROUND];
    // What multiplies a position's K S, its Q S, and its Δ on the way into S.
    float recall[ROUND], read[ROUND], write[ROUND];
};
constexpr int STAGE_BYTES = 2 * Heads::BYTES + Values::BYTES;
static_assert(SHARED_BYTES >= STAGES * STAGE_BYTES + 2 * Square::BYTES + sizeof(Factors));

struct Stage {
    Heads queries, keys;
    Values values;

    DEV Stage(u32 round) {
        queries.bytes = shared_memory() + round % STAGES * STAGE_BYTES;
        keys.bytes = queries.bytes + Heads::BYTES;
        values.bytes = keys.bytes + Heads::BYTES;
    }
};

DEV Factors& factors() { return *(Factors*)(shared_memory() + STAGES * STAGE_BYTES + 2 * Square::BYTES); }
// (I + N)⁻¹ diag(β), and Q Kᵀ ⊙ Γ.
DEV Square solver() { return {shared_memory() + STAGES * STAGE_BYTES}; }
DEV Square mixer() { return {solver().bytes + Square::BYTES}; }

// The lower blocks of K Kᵀ (jobs 0 to 2) and of Q Kᵀ (3 to 5), and the diagonal of Q Qᵀ (6 and 7).
DEV void multiply_heads(const Stage& stage) {
    for (int job = threadIdx.x / 32; job < 8; job += WARPS) {
        const int top = job < 6 ? (job % 3 > 0) * 16 : job % 2 * 16, left = job < 6 ? (job % 3 > 1) * 16 : top;
        const Heads rows{job < 3 ? stage.keys.bytes : stage.queries.bytes}, columns{job < 6 ? stage.keys.bytes : stage.queries.bytes};
        Sums sums;
        UNROLL for (int depth = 0; depth < DEPTH; depth += 16)
            multiply(sums, rows.fragment<LEFT>(top, depth), columns.fragment<RIGHT>(left, depth));
        UNROLL for (int i = 0; i < 8; i++) {
            const int row = top + Sums::row_of(i), column = left + Sums::column_of(i);
            if (job < 6) (job < 3 ? factors().key_products : factors().query_products)[row][column] = sums.at[i];
            else if (row == column) factors().query_squares[row] = sums.at[i];
        }
    }
}

// Makes N in the place of K Kᵀ, whose diagonal stays, and the mixer and each position's factors.
DEV void apply_decays(float epsilon) {
    Factors& f = factors();
    const auto key_norm = [&](int i) { return inverse_root(f.key_products[i][i] + epsilon); };
    const auto query_norm = [&](int i) { return inverse_root(f.query_squares[i] + epsilon) * rsqrtf((float)SIZE); };
    const int j = lane_index();
    const float own_norm = key_norm(j), own_gamma = f.gamma[j];
    for (int i = threadIdx.x / 32; i < ROUND; i += WARPS) {
        const float factor = j <= i ? fast_exp(f.gamma[i] - own_gamma) * own_norm : 0.0f;
        if (j < i) f.key_products[i][j] *= factor * key_norm(i) * f.beta[i];
        narrow(mixer().at(i, j), j <= i ? f.query_products[i][j] * factor * query_norm(i) : 0.0f);
    }
    if (threadIdx.x < ROUND) {
        f.recall[j] = fast_exp(own_gamma) * own_norm;
        f.read[j] = fast_exp(own_gamma) * query_norm(j);
        f.write[j] = fast_exp(f.gamma[ROUND - 1] - own_gamma) * own_norm;
    }
}

// Forward substitution by one warp, a column for each lane.
DEV void invert() {
    const int j = lane_index();
    float column[ROUND];
    UNROLL for (int i = 0; i < ROUND; i++) {
        column[i] = i == j ? factors().beta[j] : 0.0f;
        UNROLL for (int first = 0; first < i; first += 4) {
            float entries[4];
            load(entries, &factors().key_products[i][first]);
            UNROLL for (int k = 0; k < 4; k++)
                if (first + k < i) column[i] = fmaf(-entries[k], column[first + k], column[i]);
        }
        narrow(solver().at(i / 8 * 8, 0, i % 8, j), column[i]);
    }
}

// sums += rows · triangleᵀ, for a lower triangle.
DEV void multiply_triangle(Sums (&sums)[2], const Sums (&rows)[2], Square triangle) {
    multiply(sums[0], rows[0].operand(), triangle.fragment<RIGHT>(0, 0));
    multiply(sums[1], rows[0].operand(), triangle.fragment<RIGHT>(16, 0));
    multiply(sums[1], rows[1].operand(), triangle.fragment<RIGHT>(16, 16));
}

DEV void scale_positions(Sums (&sums)[2], const float* by) {
    UNROLL for (int i = 0; i < 16; i++) sums[i / 8].at[i % 8] *= by[i / 8 * 16 + Sums::column_of(i % 8)];
}

KERNEL __launch_bounds__(THREADS, BLOCKS) run_delta_net(Output* __restrict__ output, const Mixed* __restrict__ mixed,
                                                        const float* __restrict__ betas, const float* __restrict__ alphas,
                                                        const float* __restrict__ rates, const float* __restrict__ biases,
                                                        const Span* __restrict__ sequences, u32 key_heads, u32 heads,
                                                        float epsilon, Watch watch) {
    const Span sequence = sequences[blockIdx.x / SLICES / heads];
    const u32 head = blockIdx.x / SLICES % heads, first_value = blockIdx.x % SLICES * SLICE, warp = threadIdx.x / 32;
    const u32 width = (2 * key_heads + heads) * SIZE;
    // Positions past the end repeat the last row. They come after all that counts.
    const auto row_at = [&](u32 position) -> u64 { return sequence.row_at(min(position, sequence.end - 1)); };

    float alpha = 0, beta = 0;
    const auto fetch = [&](u32 round) {
        const Stage stage(round);
        const auto from = [&](u32 first) {
            return [=](int row, int column) { return mixed + row_at(round * ROUND + row) * width + first + column; };
        };
        constexpr bool WHOLE = SIZE % CHUNK == 0;
        stage.queries.fill<WHOLE>(SIZE, from(head % key_heads * SIZE));
        stage.keys.fill<WHOLE>(SIZE, from((key_heads + head % key_heads) * SIZE));
        stage.values.fill<WHOLE>(SIZE % SLICE == 0 ? SLICE : SIZE - first_value, from((2 * key_heads + head) * SIZE + first_value));
        commit_copies();
        if (warp == 0) {
            const u64 index = row_at(round * ROUND + threadIdx.x) * heads + head;
            alpha = alphas[index], beta = betas[index];
        }
    };

    Sums state[DEPTH / 16];
    Watcher<OUTPUT> watcher(watch);
    fetch(0);
    for (u32 round = 0; round * ROUND < sequence.end; round++) {
        const Stage stage(round);
        const bool more = (round + 1) * ROUND < sequence.end;
        wait_for_copies<0>();
        __syncthreads();  // This round's rows have arrived, and the last round is over.
        if (warp == 0) {
            const float x = alpha + biases[head], softplus = x > 20.0f ? x : log1pf(expf(x));
            factors().gamma[threadIdx.x] = warp_running_sum(rates[head] * softplus);
            factors().beta[threadIdx.x] = sigmoid(beta);
        }
        if (STAGES > 1 && more) fetch(round + 1);
        multiply_heads(stage);
        __syncthreads();
        apply_decays(epsilon);
        __syncthreads();
        if (warp == 0) invert();

        Sums errors[2], results[2];
        UNROLL for (int step = 0; step < DEPTH / 16; step++) {
            const Fragment<LEFT> known = state[step].operand();
            UNROLL for (int half = 0; half < 2; half++) {
                multiply(errors[half], known, stage.keys.fragment<RIGHT>(half * 16, step * 16));
                multiply(results[half], known, stage.queries.fragment<RIGHT>(half * 16, step * 16));
            }
        }
        scale_positions(errors, factors().recall);
        scale_positions(results, factors().read);
        UNROLL for (int half = 0; half < 2; half++) {
            const Fragment<LEFT> values = stage.values.fragment<LEFT, true>(half * 16, warp * 16);
            UNROLL for (int i = 0; i < 8; i++)
                errors[half].at[i] = (i % 2 ? values.blocks[i / 2].high() : values.blocks[i / 2].low()) - errors[half].at[i];
        }
        __syncthreads();  // The solver is ready.

        Sums deltas[2];
        multiply_triangle(deltas, errors, solver());
        multiply_triangle(results, deltas, mixer());
        UNROLL for (int i = 0; i < 16; i++) {
            if (i / 2 % 2) continue;  // The same position's other column is stored with this one.
            const u32 position = round * ROUND + i / 8 * 16 + Sums::column_of(i % 8), row = sequence.row_at(position);
            if (position < sequence.first || position >= sequence.end) continue;
            u32 largest = 0;
            UNROLL for (int other = 0; other < 2; other++) {
                const u32 column = first_value + warp * 16 + Sums::row_of(2 * other);
                if (SIZE % SLICE != 0 && column >= SIZE) continue;
                float result[1] = {results[i / 8].at[i % 8 + 2 * other]};
                store(output + ((u64)row * heads + head) * SIZE + column, result);
                largest = max(largest, magnitude(result));
            }
            watcher.see(largest, row);
        }
        if (!more) break;

        scale_positions(deltas, factors().write);
        const Fragment<LEFT> written[2] = {deltas[0].operand(), deltas[1].operand()};
        const float decay = fast_exp(factors().gamma[ROUND - 1]);
        UNROLL for (int step = 0; step < DEPTH / 16; step++) {
            // The update is summed apart, since tensor cores would round the state towards zero at every round.
            Sums update;
            UNROLL for (int half = 0; half < 2; half++) multiply(update, written[half], stage.keys.fragment<RIGHT, true>(half * 16, step * 16));
            UNROLL for (int i = 0; i < 8; i++) state[step].at[i] = fmaf(state[step].at[i], decay, update.at[i]);
        }
        if (STAGES == 1) {
            __syncthreads();
            fetch(round + 1);
        }
    }
    watcher.report();
}
