/* Attention that reads the KV cache's blocks in place.
 *
 * Within a block and a KV head, keys are stored [dimension][token], so that one vector scores
 * several tokens, and values [token][dimension]. */
#pragma once
#include <math.h>

#include "matmul.h"

/* GROUP is how many query heads share one pass over their KV head. */
enum { BLOCK = 16, GROUP = 4 };

typedef struct {
    const float *keys, *values; /* this KV head within block 0 */
    const int32_t *blocks;
    size_t block_stride;
    int length, head_size;
    int cold; /* no earlier token of this step has pulled the context into the CPU's cache */
} Context;

INLINE size_t place_of(const Context *context, int token) {
    return context->blocks[least(token, context->length - 1) / BLOCK] * context->block_stride + token % BLOCK;
}

INLINE void score(const int heads, const int cold, const float *queries, const Context *context,
                  float *scores, int padded) {
    const int size = context->head_size;
    for (int token = 0; token < padded; token += 2 * LANES) {
        const size_t one = place_of(context, token), two = place_of(context, token + LANES);
        const size_t three = place_of(context, token + 2 * LANES);
        const size_t four = place_of(context, token + 3 * LANES);
        vec left[GROUP], right[GROUP];
        UNROLLED for (int head = 0; head < heads; head++) left[head] = right[head] = (vec){0};
        for (int d = 0; d < size; d++) {
            if (cold) {
                __builtin_prefetch(context->keys + three + d * BLOCK, 0, 2);
                __builtin_prefetch(context->keys + four + d * BLOCK, 0, 2);
                __builtin_prefetch(context->values + one + d * BLOCK, 0, 2);
                __builtin_prefetch(context->values + two + d * BLOCK, 0, 2);
            }
            vec first = load(context->keys + one + d * BLOCK);
            vec second = load(context->keys + two + d * BLOCK);
            UNROLLED for (int head = 0; head < heads; head++) {
                vec query = splat(queries[head * size + d]);
                left[head] += query * first;
                right[head] += query * second;
            }
        }
        UNROLLED for (int head = 0; head < heads; head++) {
            store(scores + head * padded + token, left[head]);
            store(scores + head * padded + token + LANES, right[head]);
        }
    }
}

/* Turns scores into weights in place, and returns their sum. */
INLINE float weigh(float *scores, int length, int padded) {
    for (int token = length; token < padded; token++) scores[token] = -INFINITY;
    vec best = load(scores), sum = {0};
    for (int token = LANES; token < padded; token += LANES) best = larger(best, load(scores + token));
    const float peak = largest_of(best);
    for (int token = 0; token < padded; token += LANES) {
        vec weights = exp_of(load(scores + token) - peak);
        store(scores + token, weights);
        sum += weights;
    }
    return sum_of(sum);
}

INLINE void attend_group(const int heads, const float *queries, const Context *context,
                         float *scores, float *output, int width, int row, int column) {
    const int size = context->head_size, length = context->length;
    const int padded = (length + PANEL - 1) / PANEL * PANEL;
    float scale[GROUP];
    if (context->cold)
        score(heads, 1, queries, context, scores, padded);
    else
        score(heads, 0, queries, context, scores, padded);
    for (int head = 0; head < heads; head++)
        scale[head] = 1 / weigh(scores + head * padded, length, padded);

    for (int d = 0; d < size; d += 2 * LANES) {
        vec left[GROUP], right[GROUP];
        UNROLLED for (int head = 0; head < heads; head++) left[head] = right[head] = (vec){0};
        for (int start = 0; start < length; start += BLOCK) {
            const float *values =
                context->values + context->blocks[start / BLOCK] * context->block_stride + d;
            for (int token = start; token < least(length, start + BLOCK); token++, values += size) {
                vec first = load(values), second = load(values + LANES);
                UNROLLED for (int head = 0; head < heads; head++) {
                    left[head] += scores[head * padded + token] * first;
                    right[head] += scores[head * padded + token] * second;
                }
            }
        }
        UNROLLED for (int head = 0; head < heads; head++) {
            const int at = column + head * size + d;
            store(tiled(output, width, row, at), left[head] * scale[head]);
            store(tiled(output, width, row, at + LANES), right[head] * scale[head]);
        }
    }
}

/* One token's query heads, already scaled, against the KV head that they share. */
static void attend(int heads, const float *queries, const Context *context, float *scores,
                   float *output, int width, int row, int column) {
    for (; heads > 0; heads -= GROUP) {
        switch (least(heads, GROUP)) {
        case 1: attend_group(1, queries, context, scores, output, width, row, column); break;
        case 2: attend_group(2, queries, context, scores, output, width, row, column); break;
        case 3: attend_group(3, queries, context, scores, output, width, row, column); break;
        case 4: attend_group(4, queries, context, scores, output, width, row, column); break;
        }
        queries += GROUP * context->head_size;
        column += GROUP * context->head_size;
    }
}
