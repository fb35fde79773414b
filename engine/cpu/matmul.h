/* Activations times packed weights, in fp32.
 *
 * Weights come in panels of two vectors' worth of output columns, each panel contiguous along the
 * inputs. Weights that bf16 holds exactly are stored "narrow", two to a 32-bit lane, and widened in
 * registers: half the memory traffic for the same result.
 *
 * A row's sum is formed in the same order whatever else is in the batch. */
#pragma once
#include <omp.h>
#include <stddef.h>

#include "simd.h"

enum { PANEL = 2 * LANES, STRIP = 16, LOOK_AHEAD_BYTES = 4096 };

/* Rows are taken in bands of about this size, so that a band stays in the cache across panels. */
enum { BAND_BYTES = 512 * 1024 };

typedef struct {
    const char *weights;
    const float *bias;
    int32_t inputs, outputs, narrow;
} Matrix;

typedef enum { STORE, ADD, SWIGLU } Ending;

/* Activations are laid out [row tile][strip of columns][row in tile][column in strip], which makes
 * every offset in the inner loop a constant. */
INLINE float *tiled(float *base, int width, int row, int column) {
    return base + (size_t)(row / TILE) * TILE * width + (column / STRIP) * TILE * STRIP +
           (row % TILE) * STRIP + column % STRIP;
}

INLINE void multiply_tile(const int rows, const int narrow, const float *input, const char *weights,
                          int inputs, const char *ahead, int ahead_step, vec sums[TILE][2]) {
    vec left[TILE], right[TILE];
    UNROLLED for (int row = 0; row < rows; row++) left[row] = right[row] = (vec){0};
    for (int strip = 0; strip < inputs / STRIP; strip++, input += TILE * STRIP) {
        UNROLLED for (int k = 0; k < STRIP; k++) {
            vec first, second;
            __builtin_prefetch(ahead, 0, 2);
            if (narrow) {
                uvec pair = *(const uvec *)weights;
                first = (vec)(pair << 16);
                second = (vec)(pair & 0xffff0000u);
            } else {
                __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
                first = load((const float *)weights);
                second = load((const float *)weights + LANES);
            }
            weights += (narrow ? 1 : 2) * sizeof(vec);
            ahead += ahead_step;
            UNROLLED for (int row = 0; row < rows; row++) {
                vec value = splat(input[row * STRIP + k]);
                left[row] += value * first;
                right[row] += value * second;
            }
        }
    }
    UNROLLED for (int row = 0; row < rows; row++) {
        sums[row][0] = left[row];
        sums[row][1] = right[row];
    }
}

static void multiply_rows(int rows, const Matrix *matrix, const float *input, const char *weights,
                          const char *ahead, int ahead_step, vec sums[TILE][2]) {
#define CASE(n)                                                                                    \
    case n:                                                                                        \
        if (n > TILE) break;                                                                       \
        if (matrix->narrow)                                                                        \
            multiply_tile(n, 1, input, weights, matrix->inputs, ahead, ahead_step, sums);          \
        else                                                                                       \
            multiply_tile(n, 0, input, weights, matrix->inputs, ahead, ahead_step, sums);          \
        break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
#undef CASE
}

INLINE void finish_row(const Matrix *matrix, Ending ending, float *output, int row, int panel,
                       vec first, vec second) {
    if (matrix->bias) {
        first += load(matrix->bias + panel * PANEL);
        second += load(matrix->bias + panel * PANEL + LANES);
    }
    if (ending == SWIGLU) { /* The panel holds gate columns, then the matching up columns. */
        store(tiled(output, matrix->outputs / 2, row, panel * LANES),
              first / (1.0f + exp_of(-first)) * second);
        return;
    }
    float *to = output + (size_t)row * matrix->outputs + panel * PANEL;
    if (ending == ADD) {
        first += load(to);
        second += load(to + LANES);
    }
    store(to, first);
    store(to + LANES, second);
}

static void multiply_panel(const Matrix *matrix, float *input, int top, int bottom, int panel,
                           int next, Ending ending, float *output) {
    const int inputs = matrix->inputs, tiles = (bottom - top + TILE - 1) / TILE;
    const int step = (matrix->narrow ? 1 : 2) * sizeof(vec), ahead_step = (step + tiles - 1) / tiles;
    const size_t panel_bytes = (size_t)inputs * step;
    const char *weights = matrix->weights + panel * panel_bytes;
    /* Each tile fetches its part of the next panel, so that memory and arithmetic overlap. */
    const char *ahead = tiles == 1 ? weights + LOOK_AHEAD_BYTES : matrix->weights + next * panel_bytes;
    for (int row = top; row < bottom; row += TILE, ahead += inputs * ahead_step) {
        vec sums[TILE][2];
        const int count = least(TILE, bottom - row);
        multiply_rows(count, matrix, tiled(input, inputs, row, 0), weights, ahead, ahead_step, sums);
        for (int each = 0; each < count; each++)
            finish_row(matrix, ending, output, row + each, panel, sums[each][0], sums[each][1]);
    }
}

/* One thread's view of who has taken which panel. All threads count the same rounds. */
typedef struct {
    int32_t *taken_in_round;
    int32_t round;
} Team;

INLINE int take(Team *team, int panel) {
    return __atomic_exchange_n(team->taken_in_round + panel, team->round, __ATOMIC_RELAXED) != team->round;
}

/* Called by every thread of a parallel region. Each works forwards through its own run of panels,
 * then backwards through its neighbour's, since cores that are shared seldom run at one speed. */
static void multiply(Team *team, const Matrix *matrix, float *input, int rows, Ending ending,
                     float *output) {
    const int panels = matrix->outputs / PANEL, threads = omp_get_num_threads();
    const int self = omp_get_thread_num(), other = (self + 1) % threads;
    const int tiles = (rows + TILE - 1) / TILE, tile_bytes = TILE * matrix->inputs * sizeof(float);
    const int bands = least(1 + (size_t)tiles * tile_bytes / BAND_BYTES, (tiles + 3) / 4);

    for (int band = 0; band < bands; band++) {
        const int top = tiles * band / bands * TILE;
        const int bottom = least(rows, tiles * (band + 1) / bands * TILE);
        team->round++;
        for (int panel = panels * self / threads;
             panel < panels * (self + 1) / threads && take(team, panel); panel++)
            multiply_panel(matrix, input, top, bottom, panel, panel + 1, ending, output);
        for (int panel = panels * (other + 1) / threads - 1;
             panel >= panels * other / threads && take(team, panel); panel--)
            multiply_panel(matrix, input, top, bottom, panel, panel - 1, ending, output);
#pragma omp barrier
    }
}
