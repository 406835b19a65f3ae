// Portable SIMD on the vector extensions of GCC and Clang. Arithmetic is fp32, whatever `elem` is.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

// Inlined with constant bounds, a loop over accumulators unrolls and they stay in registers.
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#define UNROLL UNROLL_BY(16)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

typedef int64_t i64;
typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef BF16
typedef uint16_t elem;
typedef elem elems __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef union { uint32_t bits; float real; } Word;
// To nearest, ties to even.
#define ROUND_TO_HIGH_HALF(bits) (((bits) + 0x7FFF + ((bits) >> 16 & 1)) >> 16)

INLINE float widen(elem value) { return (Word){.bits = (uint32_t)value << 16}.real; }
INLINE elem narrow(float value) { return ROUND_TO_HIGH_HALF((Word){.real = value}.bits); }
INLINE vec widen_all(elems values) { return (vec)(__builtin_convertvector(values, uvec) << 16); }
INLINE elems narrow_all(vec values) { return __builtin_convertvector(ROUND_TO_HIGH_HALF((uvec)values), elems); }
#else
typedef float elem;
typedef vec elems;
#define widen
#define narrow
#define widen_all
#define narrow_all
#endif

INLINE vec splat(float value) { return value - (vec){0}; }
INLINE vec pick(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE vec larger(vec a, vec b) { return pick(a > b, a, b); }

INLINE float sum_lanes(vec values) {
    typedef float four __attribute__((vector_size(16)));
    union { vec whole; four parts[LANES / 4]; } split = {values};
    UNROLL for (int i = 1; i < LANES / 4; i++) split.parts[0] += split.parts[i];
    return (split.parts[0][0] + split.parts[0][2]) + (split.parts[0][1] + split.parts[0][3]);
}

// The first `count` lanes. Past them, a load gives zeros and a store writes nothing.
INLINE vec load(const elem *from, i64 count) {
    vec values = {0};
    if (count >= LANES) return widen_all(*(const elems *)from);
    for (int i = 0; i < count; i++) values[i] = widen(from[i]);
    return values;
}

INLINE void store(elem *to, vec values, i64 count) {
    if (count >= LANES) *(elems *)to = narrow_all(values);
    else for (int i = 0; i < count; i++) to[i] = narrow(values[i]);
}

// e^x for x <= 0, as 2^n times a Taylor series of the remainder. Exactly 0 where it would be subnormal.
INLINE vec exp_negative(vec x) {
    ivec vanishes = x < -80.0f;
    x = pick(vanishes, splat(0), x);
    ivec n = __builtin_convertvector(x * (float)M_LOG2E - 0.5f, ivec);
    vec r = x - __builtin_convertvector(n, vec) * (float)M_LN2, series = splat(1.0f / 5040);
    const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = series * r + terms[i];
    return pick(vanishes, splat(0), series * (vec)((n + 127) << 23));
}
