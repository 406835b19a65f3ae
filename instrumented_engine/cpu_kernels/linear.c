// out = x @ weights.T, for weights kept as bf16 and widened in registers: fp32 arithmetic for half the reading.
//
// The weights are panels of 2 * LANES output columns. For each input, a panel holds LANES words,
// whose low halves are its first LANES columns and whose high halves are the rest.
#include "vectors.h"

// Two accumulators a row, leaving registers for the operands.
#if LANES == 16 || defined(__aarch64__)
#define TILE_ROWS 12
#else
#define TILE_ROWS 6
#endif
// A block of rows stays in the L2 cache while the panels pass by.
#define BLOCK_BYTES (256 * 1024)
#define PREFETCH_BYTES 2048

int lanes(void) { return LANES; }

INLINE void multiply_tile(
    const int rows, elem *out, const float *x, const uvec *panel, i64 inputs, i64 outputs, i64 columns_left
) {
    vec low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    for (i64 k = 0; k < inputs; k++) {
        __builtin_prefetch((const char *)(panel + k) + PREFETCH_BYTES);
        vec low_weights = (vec)(panel[k] << 16), high_weights = (vec)(panel[k] & 0xFFFF0000);
        UNROLL for (int row = 0; row < rows; row++) {
            low[row] += x[row * inputs + k] * low_weights;
            high[row] += x[row * inputs + k] * high_weights;
        }
    }
    UNROLL for (int row = 0; row < rows; row++) {
        store(out + row * outputs, low[row], columns_left);
        store(out + row * outputs + LANES, high[row], columns_left - LANES);
    }
}

void linear(elem *out, const float *x, const uvec *weights, i64 rows, i64 inputs, i64 outputs) {
    i64 panels = (outputs + 2 * LANES - 1) / (2 * LANES);
    i64 block_rows = TILE_ROWS * MAX(BLOCK_BYTES / (TILE_ROWS * inputs * 4), 4);
#pragma omp parallel for collapse(2) schedule(guided, 2)
    for (i64 first = 0; first < rows; first += block_rows)
        for (i64 panel = 0; panel < panels; panel++) {
            i64 row = first, end = MIN(first + block_rows, rows), column = panel * 2 * LANES;
#define TILES_OF(count)                                                                            \
    for (; row + count <= end; row += count)                                                       \
        multiply_tile(count, out + row * outputs + column, x + row * inputs, weights + panel * inputs, \
                      inputs, outputs, outputs - column)
            TILES_OF(TILE_ROWS);
            TILES_OF(4);
            TILES_OF(2);
            TILES_OF(1);
        }
}
