// The gated delta rule, 32 positions at a time on tensor cores. With γ the running sum of the log decays in a round,
// Γ[i][j] = exp(γ[i] - γ[j]) for j <= i, and Q and K normalised:
//
//   N = the strictly lower triangle of diag(β) (K Kᵀ ⊙ Γ)        Δ = (I + N)⁻¹ diag(β) (V - diag(exp γ) K S)
//   O = diag(exp γ) Q S + (Q Kᵀ ⊙ Γ) Δ                           S = exp(γ[31]) S + Kᵀ diag(exp(γ[31] - γ)) Δ
//
// Settings: Operand, SPLIT, Mixed, Output, SIZE, STAGES. A block takes one sequence from position 0, its prefix included,
// and 16 columns of one value head for each of its warps. Grid: (sequence, head, slice of the head).
//
// S and Δ are computed transposed, so that a warp's columns of S stay in its registers, in F32, and each product's result
// is the next one's operand. Δ is solved for 16 positions at a time. Q and K are multiplied as stored; their norms join the
// other factors. γ and the inverses are computed in F32, and no exponent is positive.
#include "tile.cuh"

constexpr int ROUND = 32, WARPS = THREADS / 32, SLICE = 16 * WARPS, SLICES = (SIZE + SLICE - 1) / SLICE;
constexpr int DEPTH = (SIZE + 15) / 16 * 16;
using Heads = Tile<ROUND, DEPTH>;
using Values = Tile<ROUND, SLICE>;
using Square = Tile<ROUND, ROUND>;

// γ and β are computed for this many rounds at once, a warp for each, so that few rounds wait for memory.
constexpr int GATED_ROUNDS = WARPS < 4 ? WARPS : 4;
struct Gates { float gamma[ROUND], beta[ROUND]; };

struct Factors {
    // K Kᵀ and Q Kᵀ. Their upper right blocks are not needed, and hold the diagonal ones of Q Qᵀ. The padding keeps a
    // column out of one bank.
    float products[2][ROUND][ROUND + 4];
    Gates gates[GATED_ROUNDS];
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
// The solver's two blocks on the diagonal are those of (I + N)⁻¹ diag(β), and the one below is that of -K Kᵀ ⊙ Γ.
// The mixer is Q Kᵀ ⊙ Γ.
DEV Square solver() { return {shared_memory() + STAGES * STAGE_BYTES}; }
DEV Square mixer() { return {solver().bytes + Square::BYTES}; }

// The lower blocks of K Kᵀ (jobs 0 to 2) and of Q Kᵀ (4 to 6), and the diagonal ones of Q Qᵀ (3 and 7).
DEV void multiply_heads(const Stage& stage, int warp) {
    _Pragma("unroll 1") for (int job = warp; job < 8; job += WARPS) {
        const bool squares = job % 4 == 3;
        const int top = squares ? 0 : (job % 4 > 0) * 16, left = (job % 4 > 1) * 16;
        // A row of a panel has 128 bytes.
        const Heads rows{job < 3 ? stage.keys.bytes + 128 * top : stage.queries.bytes + 128 * (squares ? job / 4 * 16 : top)};
        const Heads columns{squares ? rows.bytes : stage.keys.bytes + 128 * left};
        Sums sums;
        UNROLL for (int depth = 0; depth < DEPTH; depth += 16)
            multiply(sums, rows.fragment<LEFT>(0, depth), columns.fragment<RIGHT>(0, depth));
        auto& products = factors().products[job / 4];
        UNROLL for (int i = 0; i < 8; i += 2)
            *(Pair<float>*)&products[top + Sums::row_of(i)][left + Sums::column_of(i)] = {sums.at[i], sums.at[i + 1]};
    }
}

// Makes N in the place of K Kᵀ, whose diagonal stays, and the mixer and each position's factors.
DEV void apply_decays(const Gates& gates, u32 warp, float epsilon) {
    Factors& f = factors();
    const u32 j = lane_index();
    const float key_norm = inverse_root(f.products[0][j][j] + epsilon), gamma = gates.gamma[j];
    const float query_norm = inverse_root(f.products[j / 16][j % 16][16 + j % 16] + epsilon) * rsqrtf((float)SIZE);
    UNROLL for (int first = 0; first < ROUND; first += WARPS) {
        const u32 i = first + warp;
        if (ROUND % WARPS != 0 && i >= ROUND) break;
        const float factor = fast_exp(gates.gamma[i] - gamma) * key_norm;
        const float entry = f.products[0][i][j] * factor * __shfl_sync(~0u, key_norm, i);
        const float mixed = f.products[1][i][j] * factor * __shfl_sync(~0u, query_norm, i);
        if (j / 16 < i / 16) narrow(solver().at(0, 0, i, j), -entry);
        else if (j < i) f.products[0][i][j] = entry * gates.beta[i];
        narrow(mixer().at(0, 0, i, j), j <= i ? mixed : 0.0f);
    }
    if (warp == 0) {
        f.recall[j] = fast_exp(gamma) * key_norm;
        f.read[j] = fast_exp(gamma) * query_norm;
        f.write[j] = fast_exp(gates.gamma[ROUND - 1] - gamma) * key_norm;
    }
}

// Forward substitution by one warp, in both blocks of the diagonal at once, a column for each lane.
DEV void invert(const Gates& gates) {
    const int j = lane_index(), corner = j / 16 * 16;
    const float beta = gates.beta[j];
    float column[16];
    UNROLL for (int i = 0; i < 16; i++) {
        column[i] = i == j % 16 ? beta : 0.0f;
        UNROLL for (int first = 0; first < i; first += 4) {
            float entries[4];
            load(entries, &factors().products[0][corner + i][corner + first]);
            UNROLL for (int k = 0; k < 4; k++)
                if (first + k < i) column[i] = fmaf(-entries[k], column[first + k], column[i]);
        }
    }
    // A store among the loads would make each row wait for the one before.
    UNROLL for (int i = 0; i < 16; i++) narrow(solver().at(i / 8 * 8 + corner, 0, i % 8, j), column[i]);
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
    const u32 head = blockIdx.x / SLICES % heads, first_value = blockIdx.x % SLICES * SLICE;
    // The shuffle tells the compiler that all lanes have the same number.
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const u32 width = (2 * key_heads + heads) * SIZE;
    // Positions past the end repeat the last row. They come after all that counts.
    const auto row_at = [&](u32 position) -> u64 { return sequence.row_at(min(position, sequence.end - 1)); };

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
    };

    Sums state[DEPTH / 16];
    Watcher<OUTPUT> watcher(watch);
    fetch(0);
    for (u32 round = 0; round * ROUND < sequence.end; round++) {
        const Stage stage(round);
        const bool more = (round + 1) * ROUND < sequence.end;
        wait_for_copies<0>();
        __syncthreads();  // This round's rows have arrived, and the last round is over.
        if (STAGES > 1 && more) fetch(round + 1);
        if (round % GATED_ROUNDS == 0 && warp < GATED_ROUNDS) {
            const u64 index = row_at(round * ROUND + threadIdx.x) * heads + head;
            const float x = alphas[index] + biases[head], beta = betas[index], softplus = x > 20.0f ? x : log1pf(expf(x));
            factors().gates[warp].gamma[lane_index()] = warp_running_sum(rates[head] * softplus);
            factors().gates[warp].beta[lane_index()] = sigmoid(beta);
        }
        const Gates& gates = factors().gates[round % GATED_ROUNDS];
        multiply_heads(stage, warp);
        __syncthreads();
        apply_decays(gates, warp, epsilon);
        __syncthreads();
        if (warp == 0) invert(gates);

        Sums errors[2], results[2];
        UNROLL for (int step = 0; step < DEPTH / 16; step++) {
            const Fragment<LEFT> known = state[step].operand();
            UNROLL for (int half = 0; half < 2; half++) {
                multiply(errors[half], known, stage.keys.fragment<RIGHT>(half * 16, step * 16));
                multiply(results[half], stage.queries.fragment<LEFT>(half * 16, step * 16), known.on_the_right());
            }
        }
        scale_positions(errors, factors().recall);
        UNROLL for (int i = 0; i < 16; i++) results[i / 8].at[i % 8] *= factors().read[i / 8 * 16 + Sums::row_of(i % 8)];
        UNROLL for (int half = 0; half < 2; half++) {
            const Fragment<LEFT> values = stage.values.fragment<LEFT, true>(half * 16, warp * 16);
            UNROLL for (int i = 0; i < 8; i++)
                errors[half].at[i] = (i % 2 ? values.blocks[i / 2].high() : values.blocks[i / 2].low()) - errors[half].at[i];
        }
        __syncthreads();  // The solver is ready.

        Sums deltas[2];
        UNROLL for (int half = 0; half < 2; half++) {
            multiply(deltas[half], errors[half].operand(), solver().fragment<RIGHT>(half * 16, half * 16));
            const Fragment<LEFT> solved = deltas[half].operand();
            if (half == 0) multiply(errors[1], solved, solver().fragment<RIGHT>(16, 0));
            UNROLL for (int later = half; later < 2; later++)
                multiply(results[later], mixer().fragment<LEFT>(later * 16, half * 16), solved.on_the_right());
        }
        UNROLL for (int line = 0; line < 4; line++) {
            const u32 position = round * ROUND + line * 8 + Sums::row_of(0), row = sequence.row_at(position);
            if (position < sequence.first || position >= sequence.end) continue;
            constexpr int VEC = SIZE % 2 ? 1 : 2;
            u32 largest = 0;
            UNROLL for (int i = 0; i < 4; i += VEC) {
                const int own = i / 2 * 4 + line % 2 * 2 + i % 2, column = first_value + warp * 16 + Sums::column_of(own);
                if (SIZE % SLICE != 0 && column >= SIZE) continue;
                float values[VEC];
                UNROLL for (int k = 0; k < VEC; k++) values[k] = results[line / 2].at[own + k];
                store(output + ((u64)row * heads + head) * SIZE + column, values);
                largest = max(largest, magnitude(values));
            }
            watcher.see(largest, row);
        }
        if (!more) break;

        scale_positions(deltas, factors().write);
        const Fragment<LEFT> written[2] = {deltas[0].operand(), deltas[1].operand()};
        const float decay = fast_exp(gates.gamma[ROUND - 1]);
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
