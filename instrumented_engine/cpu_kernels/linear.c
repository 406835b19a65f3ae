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

typedef struct { vec low, high; } Sums;
// What a tile fetches from memory while it multiplies: `stride_bytes` more for each input.
typedef struct { const char *start; i64 stride_bytes; } Ahead;

INLINE void multiply_rows(const int rows, Sums *sums, const float *x, const uvec *panel, i64 inputs, Ahead ahead) {
    vec low[TILE_ROWS] = {0}, high[TILE_ROWS] = {0};
    // Pointers that walk need fewer registers than an index, and twelve rows leave none to spare.
    for (const float *end = x + inputs; x < end; x++, panel++, ahead.start += ahead.stride_bytes) {
        __builtin_prefetch(ahead.start);
        vec low_weights = (vec)(*panel << 16), high_weights = (vec)(*panel & 0xFFFF0000);
        UNROLL for (int row = 0; row < rows; row++) {
            low[row] += x[row * inputs] * low_weights;
            high[row] += x[row * inputs] * high_weights;
        }
    }
    UNROLL for (int row = 0; row < rows; row++) sums[row] = (Sums){low[row], high[row]};
}

// A loop for each number of rows, so that a small batch is one pass, whose arithmetic hides behind its reading.
// Inlined, it would lose registers to its caller.
__attribute__((noinline))
static void multiply_tile(i64 rows, Sums *sums, const float *x, const uvec *panel, i64 inputs, Ahead ahead) {
#define FOR(count) if (count <= TILE_ROWS && rows == count) multiply_rows(count, sums, x, panel, inputs, ahead)
    FOR(1); FOR(2); FOR(3); FOR(4); FOR(5); FOR(6); FOR(7); FOR(8); FOR(9); FOR(10); FOR(11); FOR(12);
}

void linear(elem *out, const float *x, const uvec *weights, i64 rows, i64 inputs, i64 outputs) {
    i64 panels = (outputs + 2 * LANES - 1) / (2 * LANES);
    i64 block_rows = TILE_ROWS * MAX(BLOCK_BYTES / (TILE_ROWS * inputs * 4), 4);
#pragma omp parallel for collapse(2) schedule(guided, 2)
    for (i64 first = 0; first < rows; first += block_rows)
        for (i64 panel = 0; panel < panels; panel++) {
            const uvec *own = weights + panel * inputs;
            i64 end = MIN(first + block_rows, rows), tiles = (end - first + TILE_ROWS - 1) / TILE_ROWS;
            // Several tiles share the fetching of the next panel, so that it hides behind the arithmetic of all.
            Ahead ahead = {(const char *)own + (tiles > 1 ? inputs * sizeof(uvec) : PREFETCH_BYTES),
                           (sizeof(uvec) + tiles - 1) / tiles};
            for (i64 row = first; row < end; tiles--) {
                // Of even size, since a tile of one row waits on its own additions for most of a full tile's time.
                i64 count = (end - row + tiles - 1) / tiles, column = panel * 2 * LANES;
                Sums sums[TILE_ROWS];
                multiply_tile(count, sums, x + row * inputs, own, inputs, ahead);
                for (i64 i = 0; i < count; i++, row++) {
                    store(out + row * outputs + column, sums[i].low, outputs - column);
                    store(out + row * outputs + column + LANES, sums[i].high, outputs - column - LANES);
                }
                ahead.start += inputs * ahead.stride_bytes;
            }
        }
}
