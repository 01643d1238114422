// Decodes stored rows into `[output][input]`, eight values a thread; blockIdx.y is the expert.
//
// Settings: Output; VEC, a power of two up to 8 that divides a row; TRANSPOSED. The weight type's `decode8` comes first.
// Row `r` of those that are decoded is stored row `first + r / length * stride + r % length`.

KERNEL __launch_bounds__(THREADS) run_decode(Output* __restrict__ output, const u8* __restrict__ stored, u64 expert_values,
                                             u64 expert_rows, u64 first, u32 length, u32 stride, u32 first_row, u32 rows,
                                             u32 columns, float factor) {
    output += blockIdx.y * expert_values;
    for (Walk at((columns + 7) / 8); at.row < rows; at.next()) {
        const u32 run = (first_row + at.row) / length, within = (first_row + at.row) % length, column = at.column * 8;
        // `first` may have wrapped below zero, since `stored` starts at the first row that is needed.
        const u64 row = first + blockIdx.y * expert_rows + (u64)run * stride + within;
        float values[8];
        decode8(stored, row, columns, column, values);
        UNROLL for (int i = 0; i < 8; i += VEC) {
            if (VEC < 8 && column + i >= columns) break;
            float part[VEC];
            UNROLL for (int j = 0; j < VEC; j++) part[j] = values[i + j] * factor;
            if (TRANSPOSED) store(output + ((u64)run * columns + column + i) * length + within, part);
            else store(output + (u64)at.row * columns + column + i, part);
        }
    }
}
