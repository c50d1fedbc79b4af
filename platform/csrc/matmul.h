/* Matrix products: target = source x weights, for any number of rows at the price of reading the weights once.
 *
 * The weights are one linear stream of panels (backends/panels.py gives the layouts). A panel is taken a block
 * at a time, small enough to stay in the nearest cache while every tile of rows passes over it. Meanwhile the
 * tiles prefetch the next block at an even pace, so memory and arithmetic overlap at every width. */
#pragma once
#include "vectors.h"

enum { BLOCK = 256 };        /* inputs of a panel that are taken at a time */
#ifndef AHEAD
#define AHEAD 2048
#endif
enum { QUANTISED_ROWS = 4 }; /* rows in a tile of an integer product */
enum { PANEL_VECTORS = PANEL / LANES };

typedef struct {
    const char *weights; /* the block, from the tile's first column on */
    const void *inputs;  /* the tile's packed rows, from the block's first input on */
    float *sums;         /* [rows][PANEL], from the tile's first column on */
    int64_t length;      /* inputs in the block */
    const char *ahead;   /* where to prefetch */
    int64_t pace;        /* how far `ahead` moves in a step of the inner loop */
} Tile;

/* A row's group of inputs as an integer product reads them. */
typedef struct {
    int8_t values[GROUP];
    float scale;
} Quantised;

INLINE int is_quantised(Format format) { return format == INT8 || format == INT4; }
INLINE int tallest(Format format) { return is_quantised(format) ? QUANTISED_ROWS : TILE_ROWS; }

INLINE int64_t group_bytes(Format format) {
    int64_t bits = format == FLOAT32 ? 32 : format == INT8 ? 8 : format == INT4 ? 4 : 16;
    return GROUP * PANEL * bits / 8 + (is_quantised(format) ? 2 * PANEL : 0);
}

/* Bytes from a panel's first column to `column`, within one step of the inner loop. */
INLINE int64_t column_offset(Format format, int64_t column) { return column * (format == FLOAT16 ? 2 : 4); }

/* Floats come in steps of two inputs; `second` picks one. A bfloat16 word holds both. */
INLINE vec load_weights(Format format, const char *step, int second) {
    if (format == FLOAT32) return load(step + second * 4 * PANEL);
    if (format == FLOAT16) return load_float16(step + second * 2 * PANEL);
    return (vec)(second ? (uvec)load(step) & 0xffff0000 : (uvec)load(step) << 16);
}

INLINE void float_tile(Format format, int rows, int vectors, Tile tile) {
    vec sums[TILE_ROWS][4];
    const float *inputs = tile.inputs;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = load(tile.sums + r * PANEL + v * LANES);
    for (const float *end = inputs + tile.length * rows; inputs < end; inputs += 2 * rows) {
        UNROLLED for (int line = 0; line < column_offset(format, vectors * LANES); line += 64)
            __builtin_prefetch(tile.ahead + line);
        UNROLLED for (int second = 0; second < 2; second++) {
            vec weights[4];
            UNROLLED for (int v = 0; v < vectors; v++)
                weights[v] = load_weights(format, tile.weights + column_offset(format, v * LANES), second);
            UNROLLED for (int r = 0; r < rows; r++)
                UNROLLED for (int v = 0; v < vectors; v++)
                    sums[r][v] = fused(weights[v], splat(inputs[2 * r + second]), sums[r][v]);
            __asm__("" : "+r"(tile.weights)); /* have the word loaded again: no register is free to keep it */
        }
        tile.weights += group_bytes(format) * 2 / GROUP, tile.ahead += tile.pace;
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) store(tile.sums + r * PANEL + v * LANES, sums[r][v]);
}

/* Integers come in steps of four inputs, a byte each. A 4-bit byte holds two steps, each offset by 8. */
INLINE bytes load_integers(Format format, const char *group, int step) {
    if (format == INT8) return (bytes)load(group + step * 4 * PANEL);
    return (bytes)((uvec)load(group + step / 2 * 4 * PANEL) >> step % 2 * 4 & 0x0f0f0f0f) - 8;
}

INLINE void integer_tile(Format format, int rows, int vectors, int64_t column, Tile tile) {
    const Quantised *inputs = tile.inputs;
    for (const Quantised *end = inputs + tile.length / GROUP * rows; inputs < end; inputs += rows) {
        ivec totals[QUANTISED_ROWS][4] = {0};
        _Pragma("GCC unroll 2") for (int step = 0; step < GROUP / 4; step++) {
            UNROLLED for (int line = 0; line < 4 * vectors * LANES; line += 64) __builtin_prefetch(tile.ahead + line);
            tile.ahead += tile.pace;
            UNROLLED for (int r = 0; r < rows; r++) {
                int32_t four;
                memcpy(&four, inputs[r].values + 4 * step, 4);
                UNROLLED for (int v = 0; v < vectors; v++) {
                    bytes weights = load_integers(format, tile.weights + 4 * v * LANES, step);
                    totals[r][v] = dot4(weights, (bytes)(four + (ivec){0}), totals[r][v]);
                }
            }
        }
        tile.weights += group_bytes(format);
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec scales = load_bfloat16(tile.weights - 4 * column - 2 * (PANEL - column - v * LANES));
            UNROLLED for (int r = 0; r < rows; r++) {
                float *sum = tile.sums + r * PANEL + v * LANES;
                store(sum, fused(to_float(totals[r][v]), scales * inputs[r].scale, load(sum)));
            }
        }
    }
}

/* One or two rows need more columns at once, or each sum would wait for its own last step. */
INLINE int vectors_for(int64_t rows) { return rows <= 2 && PANEL_VECTORS >= 4 ? 4 : 2; }

/* A tile of rows against every column of a block. `rows` is a constant here, so the sums stay in registers. */
INLINE void sweep(Format format, int rows, Tile tile, int64_t ahead_by) {
    int vectors = vectors_for(rows), calls = PANEL_VECTORS / vectors;
    tile.pace /= calls;
    for (int64_t column = 0; column < PANEL; column += vectors * LANES) {
        if (is_quantised(format)) integer_tile(format, rows, vectors, column, tile);
        else float_tile(format, rows, vectors, tile);
        tile.weights += column_offset(format, vectors * LANES), tile.sums += vectors * LANES;
        tile.ahead += ahead_by / calls;
    }
}

/* Rows are dealt evenly over the fewest tiles that hold them. */
INLINE int64_t tile_count(Format format, int64_t rows) { return parts(rows, tallest(format)); }

INLINE void multiply_panel(Format format, const char *panel, const float *packed, int64_t rows, int64_t inputs,
                           float *sums) {
    int64_t tiles = tile_count(format, rows), least = rows / tiles, taller = rows % tiles;
    int64_t pace = group_bytes(format) * (is_quantised(format) ? 4 : 2) / GROUP / tiles;
    memset(sums, 0, rows * PANEL * sizeof(float));
    for (int64_t start = 0; start < inputs; start += BLOCK) {
        int64_t length = smaller(BLOCK, inputs - start), share = length / GROUP * group_bytes(format) / tiles;
        const char *block = panel + start / GROUP * group_bytes(format);
        const char *ahead = block + (tiles > 1 ? BLOCK / GROUP * group_bytes(format) : AHEAD);
        for (int64_t t = 0, first = 0; t < tiles; t++) {
            int64_t height = least + (t < taller), at = start * rows + first * length;
            const void *from = is_quantised(format) ? (void *)((Quantised *)packed + at / GROUP) : packed + at;
            Tile tile = {block, from, sums + first * PANEL, length, ahead + t * share, pace};
#define HEIGHT(n) case n: if (n <= tallest(format)) sweep(format, n, tile, share); break
            switch (height) {
                HEIGHT(1); HEIGHT(2); HEIGHT(3); HEIGHT(4); HEIGHT(5); HEIGHT(6);
                HEIGHT(7); HEIGHT(8); HEIGHT(9); HEIGHT(10); HEIGHT(11); HEIGHT(12);
            }
            first += height;
        }
    }
}

static void quantise(const float *values, Quantised *to) {
    vec peaks = splat(0);
    for (int i = 0; i < GROUP; i += LANES) peaks = maximum(peaks, (vec)((ivec)load(values + i) & 0x7fffffff));
    float peak = 1e-30f;
    for (int lane = 0; lane < LANES; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;
    to->scale = peak / 127;
    for (int i = 0; i < GROUP; i += LANES) {
        ivec nearest = (ivec)(load(values + i) * (127 / peak) + 0x1.8p23f);
        for (int lane = 0; lane < LANES; lane++) to->values[i + lane] = (int8_t)nearest[lane];
    }
}

/* Lays one block of the source out as [tile][step][row][the step's inputs]. */
static void pack_block(const Job *job, const Op *op, int64_t rows, int64_t start, int64_t length) {
    int64_t tiles = tile_count(op->format, rows);
    for (int64_t t = 0, first = 0; t < tiles; t++) {
        int64_t height = rows / tiles + (t < rows % tiles), at = start * rows + first * length;
        for (int64_t r = 0; r < height; r++) {
            const float *row = row_of(job, op->source, first + r) + start;
            if (is_quantised(op->format))
                for (int64_t g = 0; g < length / GROUP; g++)
                    quantise(row + g * GROUP, (Quantised *)job->packed + at / GROUP + g * height + r);
            else
                for (int64_t i = 0; i < length; i += 2) memcpy(job->packed + at + i * height + 2 * r, row + i, 8);
        }
        first += height;
    }
}

static void matmul(const Job *job, Member *member, const Op *op, int64_t rows) {
    int64_t inputs = round_up(job->model->widths[op->source], GROUP);
    EACH_TASK(block, member, parts(inputs, BLOCK))
        pack_block(job, op, rows, block * BLOCK, smaller(BLOCK, inputs - block * BLOCK));
    team_barrier(member);

    float *sums = scratch_of(job, member);
    EACH_TASK(p, member, parts(job->model->widths[op->target], PANEL)) {
        const char *panel = (const char *)op->weight + p * (inputs / GROUP) * group_bytes(op->format);
#define FORMAT(name) case name: multiply_panel(name, panel, job->packed, rows, inputs, sums); break
        switch (op->format) { FORMAT(FLOAT32); FORMAT(BFLOAT16); FORMAT(FLOAT16); FORMAT(INT8); FORMAT(INT4); }
        for (int64_t r = 0; r < rows; r++)
            for (int64_t c = 0; c < PANEL; c += LANES) {
                float *to = row_of(job, op->target, r) + p * PANEL + c;
                vec sum = load(sums + r * PANEL + c);
                if (op->extra) sum += load(op->extra + p * PANEL + c);
                store(to, op->accumulate ? load(to) + sum : sum);
            }
    }
}
