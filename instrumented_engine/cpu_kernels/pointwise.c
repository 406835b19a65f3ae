// What lies between a layer's matrix products, each in one pass. Stock modules take five to fourteen.
#include "vectors.h"

// Below this many elements, waking the other threads costs more than they save.
#define PARALLEL_ELEMENTS 16384

void rms_norm(elem *out, const elem *x, const float *weight, i64 rows, i64 width, float epsilon) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (i64 row = 0; row < rows; row++) {
        const elem *values = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (i64 i = 0; i < width; i++) squares += widen(values[i]) * widen(values[i]);
        float scale = 1 / sqrtf(squares / width + epsilon);
        for (i64 i = 0; i < width; i++) out[row * width + i] = narrow(widen(values[i]) * scale * weight[i]);
    }
}

// Each row of `x` is a gate and then its values, both of `width`.
void gated_silu(elem *out, const elem *x, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > PARALLEL_ELEMENTS)
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i += LANES) {
            vec gate = load(x + 2 * row * width + i, width - i), up = load(x + (2 * row + 1) * width + i, width - i);
            vec decay = exp_negative(-larger(gate, -gate));
            vec sigmoid = pick(gate < 0, decay, splat(1)) / (1 + decay);
            store(out + row * width + i, gate * sigmoid * up, width - i);
        }
}

// Rotary position embedding of each token's first `heads` heads, in place. `cos` and `sin` are (tokens, dim).
void rotate(elem *x, const elem *cos, const elem *sin, i64 tokens, i64 token_stride, i64 heads, i64 dim) {
#pragma omp parallel for if (tokens * heads * dim > PARALLEL_ELEMENTS)
    for (i64 token = 0; token < tokens; token++)
        for (i64 head = 0; head < heads; head++) {
            elem *front = x + token * token_stride + head * dim, *back = front + dim / 2;
            const elem *c = cos + token * dim, *s = sin + token * dim;
#pragma omp simd
            for (i64 i = 0; i < dim / 2; i++) {
                float a = widen(front[i]), b = widen(back[i]);
                front[i] = narrow(a * widen(c[i]) - b * widen(s[i]));
                back[i] = narrow(b * widen(c[dim / 2 + i]) + a * widen(s[dim / 2 + i]));
            }
        }
}
