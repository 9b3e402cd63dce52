/* The search for nearest points, on which k-means and k-NN are built. nearest.py lists the same records. */
#pragma once

#include <math.h>

#include "jobs.h"

#define PANEL 32       /* points that are screened together */
#define BLOCK_ROWS 256 /* rows that meet a panel while it is in the L1 cache */
#define PADDING 16     /* a widened row is filled with zeros up to a multiple of this */

enum { ROWS_UINT8, ROWS_FLOAT16, ROWS_FLOAT32, ROWS_FLOAT64 };

typedef struct {
    const char *address;
    Word type, count, features, stride;
    Word unit_length; /* whether each row stands for its direction */
} Rows;

/* Points with their int16 copies, which are taken about `origin`. Every float32 length is in multiples of 1 / unit. */
typedef struct {
    Rows points;
    const double *origin;
    double unit;
    int16_t *packed; /* [panel][pair of features][point][2] */
    float *norms, *scales;
    const int32_t *labels;
} PointTable;

typedef struct {
    Rows rows;
    const PointTable *table;
    Word wanted;
    double *distances; /* squared; with `labels`, a heap of `wanted` for each row, the farthest first */
    int32_t *labels;
    const int32_t *places; /* of each label in the table. If given, a search starts from the row's label. */
    float *upper, *lower;  /* Yinyang's bounds: on the distance to a row's own point, and to the others of each group */
    Word groups, group_panels;
    const float *drifts, *group_drifts;
    float *estimates; /* if given, nothing is searched, and this takes a lower bound on every squared distance */
} Search;

typedef struct {
    void (*pack)(const PointTable *table, char *scratch);
    Word (*search)(const Search *search, char *scratch);
    void (*measure)(const Rows *rows, const Rows *points, const int32_t *places, double *distances, char *scratch);
    void (*add)(const Rows *rows, const int32_t *places, const double *anchors, double *sums, char *scratch);
} NearestPath;

extern const NearestPath nearest_portable, nearest_avx2, nearest_avx512;

INLINE Word padded(Word features) { return ceil_div(features, PADDING) * PADDING; }
/* The extra cache line keeps long rows out of one another's cache sets. */
INLINE Word quantized_stride(Word features) { return padded(features) + (features % 512 ? 0 : 32); }
INLINE float lesser(float a, float b) { return a < b ? a : b; }
INLINE float root(float value) { return sqrtf(value > 0 ? value : 0); }
