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
} Context;

INLINE void score(const int heads, const float *queries, const Context *context, float *scores,
                  int padded) {
    const int size = context->head_size, count = padded / BLOCK;
    for (int block = 0; block < count; block++) {
        const size_t here = context->blocks[block] * context->block_stride;
        const size_t next = context->blocks[least(block + 1, count - 1)] * context->block_stride;
        for (int token = 0; token < BLOCK; token += LANES) {
            vec even[GROUP], odd[GROUP];
            UNROLLED for (int head = 0; head < heads; head++) even[head] = odd[head] = (vec){0};
            for (int d = 0; d < size; d += 2) {
                const size_t at = d * BLOCK + token;
                __builtin_prefetch(context->keys + next + at);
                __builtin_prefetch(context->keys + next + at + BLOCK);
                __builtin_prefetch(context->values + here + at, 0, 2);
                __builtin_prefetch(context->values + here + at + BLOCK, 0, 2);
                vec first = load(context->keys + here + at);
                vec second = load(context->keys + here + at + BLOCK);
                UNROLLED for (int head = 0; head < heads; head++) {
                    even[head] += queries[head * size + d] * first;
                    odd[head] += queries[head * size + d + 1] * second;
                }
            }
            UNROLLED for (int head = 0; head < heads; head++)
                store(scores + head * padded + block * BLOCK + token, even[head] + odd[head]);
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
    const int padded = (length + BLOCK - 1) / BLOCK * BLOCK;
    float scale[GROUP];
    score(heads, queries, context, scores, padded);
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
