/* Prints the GFLOP/s of fp32 multiply-adds that never leave the registers, on all cores. */
#include <omp.h>
#include <stdio.h>

#include "simd.h"

enum { TURNS = 100 * 1000 * 1000 };

/* Values that the compiler can neither know nor discard. */
static volatile vec unknown;

static void work(void) {
    vec left[TILE], right[TILE];
    const vec factor = unknown, term = unknown;
    UNROLLED for (int at = 0; at < TILE; at++) left[at] = unknown, right[at] = unknown;
    for (int turn = 0; turn < TURNS; turn++)
        UNROLLED for (int at = 0; at < TILE; at++) {
            left[at] = left[at] * factor + term;
            right[at] = right[at] * factor + term;
        }
    UNROLLED for (int at = 0; at < TILE; at++) unknown = left[at], unknown = right[at];
}

int main(void) {
    double total = 0;
#pragma omp parallel reduction(+ : total)
    {
        const double began = omp_get_wtime();
        work();
        total = 4.0 * TILE * LANES * TURNS / (omp_get_wtime() - began);
    }
    printf("%f\n", total / 1e9);
}
