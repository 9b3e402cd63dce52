// The loops over windows that training spends its time in, apart from matrix products. An image is
// channels x height x width x rows, dense, so the innermost loops run along the batch.

#include <stdint.h>
#include <string.h>

#define PUBLIC __attribute__((visibility("default")))
#define BLOCK 64

// Every pair is (height, width). float_windows.py fills it.
typedef struct {
    int64_t channels, rows, size[2], outputs[2], kernel[2], stride[2], dilation[2], pad[2];
} Geometry;

// Where a tap of a window lies in its channel of the image, or -1 in the padding.
static inline int64_t pixel_at(const Geometry *g, int64_t line, int64_t column, int64_t down, int64_t across) {
    int64_t y = line * g->stride[0] + down * g->dilation[0] - g->pad[0];
    int64_t x = column * g->stride[1] + across * g->dilation[1] - g->pad[1];
    return y < 0 || y >= g->size[0] || x < 0 || x >= g->size[1] ? -1 : (y * g->size[1] + x) * g->rows;
}

// Adds terms of channels x kernel x outputs x rows to their pixels, in an image that includes its padding.
PUBLIC void dlakit_add_patches(const Geometry *g, const float *restrict terms, float *restrict image) {
    // Without a stride, a whole line is one run, which matters where there are few rows.
    int64_t runs = g->stride[1] == 1 ? 1 : g->outputs[1], length = g->outputs[1] * g->rows / runs;
    int64_t step = g->stride[1] * g->rows;
    for (int64_t channel = 0; channel < g->channels; channel++, image += g->size[0] * g->size[1] * g->rows)
        for (int64_t down = 0; down < g->kernel[0]; down++)
            for (int64_t across = 0; across < g->kernel[1]; across++)
                for (int64_t line = 0; line < g->outputs[0]; line++) {
                    float *pixels = image + pixel_at(g, line, 0, down, across);
                    for (int64_t run = 0; run < runs; run++, pixels += step, terms += length)
                        for (int64_t i = 0; i < length; i++) pixels[i] += terms[i];
                }
}

static void route(const Geometry *g, int64_t line, int64_t column, int64_t count, const float *restrict x,
                  const float *restrict maxima, const float *restrict gradient, float *restrict image) {
    float left[BLOCK];
    for (int64_t row = 0; row < count; row++) left[row] = gradient[row];
    for (int64_t down = 0; down < g->kernel[0]; down++)
        for (int64_t across = 0; across < g->kernel[1]; across++) {
            int64_t at = pixel_at(g, line, column, down, across);
            if (at < 0) continue;
            for (int64_t row = 0; row < count; row++) {
                float amount = left[row], share = x[at + row] == maxima[row] ? amount : 0.0f;
                left[row] = x[at + row] == maxima[row] ? 0.0f : amount;
                image[at + row] += share;
            }
        }
}

// Gives each window's gradient to the first of its pixels that equals its maximum.
PUBLIC void dlakit_max_pool_gradient(const Geometry *g, const float *x, const float *maxima, const float *gradient,
                                     float *image) {
    int64_t rows = g->rows, plane = g->size[0] * g->size[1] * rows;
    for (int64_t channel = 0; channel < g->channels; channel++, x += plane, image += plane) {
        memset(image, 0, plane * sizeof(float));
        for (int64_t line = 0; line < g->outputs[0]; line++)
            for (int64_t column = 0; column < g->outputs[1]; column++, maxima += rows, gradient += rows)
                for (int64_t row = 0; row < rows; row += BLOCK)
                    route(g, line, column, rows - row < BLOCK ? rows - row : BLOCK, x + row, maxima + row,
                          gradient + row, image + row);
    }
}
