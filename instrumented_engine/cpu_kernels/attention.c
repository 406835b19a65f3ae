// Causal attention for a whole mixed batch, read straight from the paged cache, with a running softmax.
//
// A tile is some rows of one sequence and one KV head, a row being a (new token, query head) pair.
// A prompt's tile lays its rows across the lanes. A decode has too few rows for that, and lays out dimensions.
#include "vectors.h"

#define TILE_VECS 2
#define TILE_ROWS (TILE_VECS * LANES)
#define CHUNK_KEYS 32
#define AT_ONCE 4  // Keys or dimensions whose sums are in registers together.
#define MAX_DIM 512
#define CACHE_LINE_BYTES 64
#define LOWEST_SCORE -1e30f

// One layer's call. Its fields are in the order of `paged_attention`'s arguments.
typedef struct {
    elem *out;
    const elem *query, *keys, *values;
    i64 query_stride, heads, kv_heads, dim, block_size, window;
    float scale, softcap;
} Layer;

typedef struct {
    const i64 *block_table;
    i64 first_token, context_tokens, kv_head, first_row, rows;
} Tile;

// Where the keys and values from `start` on are. Positions from `end` on repeat the one before it.
INLINE void find_chunk(i64 *places, const Layer *layer, const Tile *tile, i64 start, i64 end) {
    start = MIN(start, end - 1);
    i64 block = start / layer->block_size, offset = start % layer->block_size;
    for (int i = 0; i < CHUNK_KEYS; i++) {
        i64 slot = (tile->block_table[block] * layer->kv_heads + tile->kv_head) * layer->block_size + offset;
        places[i] = slot * layer->dim;
        if (start + i + 1 < end && ++offset == layer->block_size) block++, offset = 0;
    }
}

INLINE vec soft_cap(vec score, float cap) {
    if (!cap) return score;
    vec decay = exp_negative(larger(score, -score) * (-2 / cap));
    return pick(score < 0, splat(-cap), splat(cap)) * (1 - decay) / (1 + decay);
}

// ---- Prompts: rows across the lanes

typedef vec Across[TILE_VECS];

// The chunk's rows in fp32, which for bf16 means a copy in `scratch`.
INLINE void widen_chunk(const float **rows, const elem *cache, const i64 *places, float *scratch, i64 dim) {
    for (int i = 0; i < CHUNK_KEYS; i++) {
#ifdef BF16
        for (i64 d = 0; d < dim; d++) scratch[i * dim + d] = widen(cache[places[i] + d]);
        rows[i] = scratch + i * dim;
#else
        rows[i] = cache + places[i];
#endif
    }
}

#define EACH_SUM UNROLL for (int i = 0; i < AT_ONCE; i++) UNROLL for (int v = 0; v < TILE_VECS; v++)

INLINE void score_chunk(Across *scores, Across *query, const float **keys, i64 dim) {
    for (int first = 0; first < CHUNK_KEYS; first += AT_ONCE) {
        Across sums[AT_ONCE] = {0};
        UNROLL_BY(4) for (i64 d = 0; d < dim; d++) EACH_SUM sums[i][v] += keys[first + i][d] * query[d][v];
        EACH_SUM scores[first + i][v] = sums[i][v];
    }
}

INLINE void mix_chunk(Across *mixed, const vec *fade, Across *weights, const float **values, i64 dim) {
    for (i64 d = 0; d < dim; d += AT_ONCE) {
        Across sums[AT_ONCE];
        EACH_SUM sums[i][v] = mixed[d + i][v] * fade[v];
        UNROLL_BY(4) for (int key = 0; key < CHUNK_KEYS; key++)
            EACH_SUM sums[i][v] += values[key][d + i] * weights[key][v];
        EACH_SUM mixed[d + i][v] = sums[i][v];
    }
}

static void attend_prompt(const Layer *layer, const Tile *tile) {
    i64 dim = layer->dim, group = layer->heads / layer->kv_heads, out_places[TILE_ROWS], places[CHUNK_KEYS];
    _Alignas(CACHE_LINE_BYTES) Across query[MAX_DIM], mixed[MAX_DIM], scores[CHUNK_KEYS], best, fade, total = {0};
    int32_t positions[TILE_ROWS];
    for (int lane = 0; lane < TILE_ROWS; lane++) {
        i64 row = tile->first_row + MIN(lane, tile->rows - 1), token = tile->first_token + row / group;
        i64 head = tile->kv_head * group + row % group;
        const elem *own = layer->query + token * layer->query_stride + head * dim;
        for (i64 d = 0; d < dim; d++) ((float *)query[d])[lane] = widen(own[d]) * layer->scale;
        positions[lane] = tile->context_tokens + row / group;
        out_places[lane] = (token * layer->heads + head) * dim;
    }
    memset(mixed, 0, dim * sizeof(Across));
    for (int v = 0; v < TILE_VECS; v++) best[v] = splat(LOWEST_SCORE);

    int32_t window = layer->window, end = positions[tile->rows - 1] + 1;
    for (int32_t start = MAX(positions[0] - window + 1, 0); start < end; start += CHUNK_KEYS) {
        const float *rows[CHUNK_KEYS];
        float scratch[CHUNK_KEYS * MAX_DIM];
        find_chunk(places, layer, tile, start, end);
        widen_chunk(rows, layer->keys, places, scratch, dim);
        score_chunk(scores, query, rows, dim);
        for (int v = 0; v < TILE_VECS; v++) {
            vec new_best = best[v];
            for (int key = 0; key < CHUNK_KEYS; key++) {
                ivec distance = ((ivec *)positions)[v] - (start + key), is_seen = (distance >= 0) & (distance < window);
                scores[key][v] = pick(is_seen, soft_cap(scores[key][v], layer->softcap), splat(-INFINITY));
                new_best = larger(new_best, scores[key][v]);
            }
            fade[v] = exp_negative(best[v] - new_best);
            total[v] *= fade[v];
            best[v] = new_best;
            for (int key = 0; key < CHUNK_KEYS; key++) {
                scores[key][v] = exp_negative(scores[key][v] - new_best);
                total[v] += scores[key][v];
            }
        }
        widen_chunk(rows, layer->values, places, scratch, dim);
        mix_chunk(mixed, fade, scores, rows, dim);
    }
    for (i64 d = 0; d < dim; d++)
        for (int v = 0; v < TILE_VECS; v++) mixed[d][v] /= total[v];
    for (int lane = 0; lane < tile->rows; lane++)
        for (i64 d = 0; d < dim; d++) layer->out[out_places[lane] + d] = narrow(((float *)mixed[d])[lane]);
}

// ---- Decodes: dimensions across the lanes

#define CHUNK_VECS (CHUNK_KEYS / LANES)

typedef struct {
    _Alignas(CACHE_LINE_BYTES) vec query[MAX_DIM / LANES], mixed[MAX_DIM / LANES], total;
    float best;
} Row;

// Blocks are too scattered for the processor to guess.
INLINE void fetch(const Layer *layer, i64 place) {
    for (i64 d = 0; d < layer->dim; d += CACHE_LINE_BYTES / sizeof(elem))
        __builtin_prefetch(layer->keys + place + d), __builtin_prefetch(layer->values + place + d);
}

INLINE void add_chunk(Row *row, const Layer *layer, const i64 *places, i64 count, const i64 *next, int num_next) {
    i64 dim_vecs = layer->dim / LANES;
    vec scores[CHUNK_VECS];
    for (int first = 0; first < CHUNK_KEYS; first += AT_ONCE) {
        vec sums[AT_ONCE] = {0};
        for (int i = first * num_next / CHUNK_KEYS; i < (first + AT_ONCE) * num_next / CHUNK_KEYS; i++)
            fetch(layer, next[i]);
        for (i64 d = 0; d < dim_vecs; d++)
            UNROLL for (int i = 0; i < AT_ONCE; i++)
                sums[i] += load(layer->keys + places[first + i] + d * LANES, LANES) * row->query[d];
        UNROLL for (int i = 0; i < AT_ONCE; i++) ((float *)scores)[first + i] = sum_lanes(sums[i]);
    }
    float *weights = (float *)scores, best = row->best;
    for (int v = 0; v < CHUNK_VECS; v++) scores[v] = soft_cap(scores[v], layer->softcap);
    for (i64 key = count; key < CHUNK_KEYS; key++) weights[key] = -INFINITY;
    for (int key = 0; key < CHUNK_KEYS; key++) best = MAX(best, weights[key]);
    vec fade = exp_negative(splat(row->best - best));
    row->best = best;
    row->total *= fade;
    for (int v = 0; v < CHUNK_VECS; v++) row->total += scores[v] = exp_negative(scores[v] - best);
    for (i64 d = 0; d < dim_vecs; d++) {
        vec sums[AT_ONCE] = {row->mixed[d] * fade};
        UNROLL for (int key = 0; key < CHUNK_KEYS; key++)
            sums[key % AT_ONCE] += load(layer->values + places[key] + d * LANES, LANES) * weights[key];
        row->mixed[d] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
}

static void attend_decode(const Layer *layer, const Tile *tile) {
    i64 dim = layer->dim, first_head = tile->kv_head * (layer->heads / layer->kv_heads) + tile->first_row;
    const elem *query = layer->query + tile->first_token * layer->query_stride + first_head * dim;
    Row rows[TILE_ROWS];
    for (int r = 0; r < tile->rows; r++) {
        for (i64 d = 0; d < dim / LANES; d++) {
            rows[r].query[d] = load(query + r * dim + d * LANES, LANES) * layer->scale;
            rows[r].mixed[d] = splat(0);
        }
        rows[r].total = splat(0), rows[r].best = LOWEST_SCORE;
    }
    i64 end = tile->context_tokens + 1, start = MAX(end - layer->window, 0), places[CHUNK_KEYS], next[CHUNK_KEYS];
    for (find_chunk(next, layer, tile, start, end); start < end; start += CHUNK_KEYS) {
        memcpy(places, next, sizeof places);
        find_chunk(next, layer, tile, start + CHUNK_KEYS, end);
        for (int r = 0; r < tile->rows; r++) {  // Each row fetches its share of the next chunk.
            int from = r * CHUNK_KEYS / tile->rows, to = (r + 1) * CHUNK_KEYS / tile->rows;
            add_chunk(&rows[r], layer, places, end - start, next + from, to - from);
        }
    }
    elem *out = layer->out + (tile->first_token * layer->heads + first_head) * dim;
    for (int r = 0; r < tile->rows; r++)
        for (i64 d = 0; d < dim / LANES; d++)
            store(out + r * dim + d * LANES, rows[r].mixed[d] / sum_lanes(rows[r].total), LANES);
}

// ---- The whole batch

// `dim` must be a multiple of AT_ONCE, and at most MAX_DIM. `softcap` is 0 for none.
void paged_attention(
    elem *out, const elem *query, const elem *keys, const elem *values,
    i64 query_stride, i64 heads, i64 kv_heads, i64 dim, i64 block_size, i64 window, float scale, float softcap,
    const i64 *positions, const i64 *table_starts, const i64 *block_tables, const i64 *query_starts, i64 tokens
) {
    Layer layer = {out, query, keys, values, query_stride, heads, kv_heads, dim, block_size, window, scale, softcap};
#pragma omp parallel
    for (i64 seq = 0; query_starts[seq] < tokens; seq++) {
        i64 first = query_starts[seq], new_tokens = query_starts[seq + 1] - first, rows = new_tokens * (heads / kv_heads);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 kv_head = 0; kv_head < kv_heads; kv_head++)
            for (i64 row = 0; row < rows; row += TILE_ROWS) {
                Tile tile = {
                    block_tables + table_starts[first], first, positions[first],
                    kv_head, row, MIN(rows - row, TILE_ROWS),
                };
                (new_tokens == 1 && dim % LANES == 0 ? attend_decode : attend_prompt)(&layer, &tile);
            }
    }
}

// Copies each token's heads into its slot of the cache.
void scatter(
    elem *cache, const elem *from, const i64 *positions, const i64 *table_starts, const i64 *block_tables,
    i64 block_size, i64 token_stride, i64 tokens, i64 heads, i64 dim
) {
#pragma omp parallel for if (tokens > 64)
    for (i64 token = 0; token < tokens; token++)
        for (i64 head = 0; head < heads; head++) {
            i64 block = block_tables[table_starts[token] + positions[token] / block_size];
            i64 slot = (block * heads + head) * block_size + positions[token] % block_size;
            memcpy(cache + slot * dim, from + token * token_stride + head * dim, dim * sizeof(elem));
        }
}
