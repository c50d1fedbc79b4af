/* From a row of logits to its token. backends/readout.py is the readable twin of this file. */
#pragma once
#include "vectors.h"

/* Rows here are padded with -infinity to whole sets of partial sums. */
#define EACH_VECTOR(i, part, size) \
    for (int64_t set_ = 0; set_ < (size); set_ += 16) \
        for (int64_t part = 0, i = set_; part < PARTIALS; part++, i += LANES)

static float peak_of(const float *values, int64_t size) {
    vec peaks[PARTIALS];
    for (int part = 0; part < PARTIALS; part++) peaks[part] = splat(-INFINITY);
    EACH_VECTOR(i, part, size) peaks[part] = maximum(load(values + i), peaks[part]);
    float peak = -INFINITY;
    for (int i = 0; i < 16; i++) peak = fmaxf(peak, peaks[i / LANES][i % LANES]);
    return peak;
}

static float log_total(const float *values, int64_t size, float peak) {
    vec partials[PARTIALS] = {0};
    EACH_VECTOR(i, part, size) partials[part] += exponential(load(values + i) - peak);
    return logf(total_of(partials));
}

/* Puts a value into a ranking, at `place` or above. */
INLINE void insert(float value, int64_t id, int64_t place, int32_t *ids, float *best) {
    for (; place && value > best[place - 1]; place--) best[place] = best[place - 1], ids[place] = ids[place - 1];
    best[place] = value, ids[place] = (int32_t)id;
}

/* The `count` largest values and their ids, best first; the lower id wins a tie. */
static void rank(const float *values, int64_t size, int64_t count, int32_t *ids, float *best) {
    for (int64_t id = 0; id < count; id++) insert(values[id], id, id, ids, best);
    float least = best[count - 1];
    for (int64_t id = count; id < size; id++)
        if (__builtin_expect(values[id] > least, 0)) {
            insert(values[id], id, count - 1, ids, best);
            least = best[count - 1];
        }
}

/* The weight of the gaps from `floor` up; each weighs one if `weights` is NULL. */
static float weight_from(const float *gaps, const float *weights, int64_t size, float floor) {
    vec partials[PARTIALS] = {0};
    EACH_VECTOR(i, part, size)
        partials[part] += choose(load(gaps + i) >= floor, weights ? load(weights + i) : splat(1), splat(0));
    return total_of(partials);
}

/* The highest floor that keeps a weight of `needed`. It bisects the floor's bits, which spares a sort. */
static float floor_for(const float *gaps, const float *weights, int64_t size, float needed) {
    union { uint32_t bits; float depth; } low = {0}, high = {.depth = INFINITY}, middle;
    while (low.bits < high.bits) {
        middle.bits = low.bits + (high.bits - low.bits) / 2;
        if (weight_from(gaps, weights, size, -middle.depth) >= needed) high = middle;
        else low.bits = middle.bits + 1;
    }
    return -low.depth;
}

static void temper(const Draw *draw, const float *gaps, float *weights, int64_t size) {
    for (int64_t i = 0; i < size; i += LANES) store(weights + i, exponential(load(gaps + i) / draw->temperature));
}

/* The least gap below the best logit that top-k, top-p and min-p, in that order, let through. */
static float filter_floor(const Draw *draw, const float *gaps, float *weights, int64_t size) {
    float floor = draw->top_k ? floor_for(gaps, NULL, size, (float)draw->top_k) : -INFINITY;
    if (draw->top_p < 1) {
        temper(draw, gaps, weights, size);
        floor = fmaxf(floor, floor_for(gaps, weights, size, draw->top_p * weight_from(gaps, weights, size, floor)));
    }
    return draw->min_p > 0 ? fmaxf(floor, draw->temperature * logf(draw->min_p)) : floor;
}

INLINE uvec scramble(uvec x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

static void add_noise(const Draw *draw, float *gaps, int64_t size, float floor) {
    uvec ids;
    for (int lane = 0; lane < LANES; lane++) ids[lane] = lane;
    for (int64_t i = 0; i < size; i += LANES, ids += LANES) {
        uvec bits = scramble(scramble(ids + (uint32_t)draw->noise_key) ^ (uint32_t)(draw->noise_key >> 32));
        vec uniform = (to_float((ivec)(bits >> 9)) + 0.5f) * 0x1p-23f, gap = load(gaps + i);
        vec gumbel = -logarithm(-logarithm(uniform));
        store(gaps + i, choose(gap >= floor, gap + gumbel * draw->temperature, splat(-INFINITY)));
    }
}

/* Edits the scores of the `count` ids from `first` on. */
static void edit(const Draw *draw, float *scores, int64_t first, int64_t count) {
    for (int64_t e = 0; e < draw->edit_count; e++) {
        int64_t place = draw->edit_ids[e] - first;
        if (place < 0 || place >= count) continue;
        const float *amounts = draw->edits + 3 * e;
        float score = scores[place] + amounts[0];
        if (amounts[1]) score = score > 0 ? score / draw->repetition : score * draw->repetition;
        scores[place] = score - amounts[2];
    }
    if (draw->allowed)
        for (int64_t id = first; id < first + count; id++)
            scores[id - first] = draw->allowed[id >> 5] >> (id & 31) & 1 ? scores[id - first] : -INFINITY;
}

enum { DRAWN, LIKELIEST, RUNNER_UP, ENTROPY, CHANCE };

/* Fills in all of a spread but DRAWN and CHANCE, and gives the best score. */
static float measure_spread(const float *scores, int64_t size, float *spread) {
    int32_t ids[2];
    float best[2];
    rank(scores, size, 2, ids, best);
    vec weights[PARTIALS] = {0}, depths[PARTIALS] = {0};
    EACH_VECTOR(i, part, size) {
        vec gap = load(scores + i) - best[0], weight = exponential(gap);
        weights[part] += weight;
        depths[part] -= choose(weight > 0, weight * gap, splat(0)); /* a banned token would give 0 * infinity */
    }
    float total = total_of(weights);
    spread[LIKELIEST] = -logf(total);
    spread[RUNNER_UP] = best[1] - best[0] + spread[LIKELIEST];
    spread[ENTROPY] = total_of(depths) / total - spread[LIKELIEST];
    return best[0];
}

static void draw_row(const Draw *draw, const float *logits, float *scores) {
    int64_t size = round_up(draw->vocabulary, 16), faults = 0;
    for (int64_t id = 0; id < draw->vocabulary; id++) scores[id] = logits[id], faults |= !(logits[id] < INFINITY);
    for (int64_t id = draw->vocabulary; id < size; id++) scores[id] = -INFINITY;

    float *logprobs = draw->values + draw->choices, normaliser = NAN;
    if (draw->alternatives) {
        rank(scores, size, draw->alternatives, draw->ids + draw->choices, logprobs);
        normaliser = logprobs[0] + log_total(scores, size, logprobs[0]);
        for (int64_t i = 0; i < draw->alternatives; i++) logprobs[i] -= normaliser;
    }

    edit(draw, scores, 0, draw->vocabulary);
    float likeliest = draw->spread ? measure_spread(scores, size, draw->spread) : NAN, log_mass = 0;
    if (draw->temperature > 0) {
        float peak = peak_of(scores, size);
        for (int64_t id = 0; id < size; id++) scores[id] -= peak;
        float floor = filter_floor(draw, scores, scores + size, size);
        if (draw->spread) {
            temper(draw, scores, scores + size, size);
            log_mass = logf(weight_from(scores, scores + size, size, floor));
        }
        add_noise(draw, scores, size, floor);
    }
    rank(scores, size, draw->choices, draw->ids, draw->values);
    float best = draw->values[0], total = log_total(scores, size, best);
    for (int64_t i = 0; i < draw->choices; i++) draw->values[i] = expf(draw->values[i] - best - total);
    logprobs[draw->alternatives] = logits[draw->ids[0]] - normaliser;
    if (draw->spread) {
        float drawn = logits[draw->ids[0]]; /* its score has gone under the noise */
        edit(draw, &drawn, draw->ids[0], 1);
        draw->spread[DRAWN] = drawn - likeliest + draw->spread[LIKELIEST];
        draw->spread[CHANCE] = draw->temperature > 0 ? (drawn - likeliest) / draw->temperature - log_mass : 0;
    }
    if (faults || !(best > -INFINITY)) draw->ids[0] = -1;
}
