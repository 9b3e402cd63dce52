/* PDP: each window is reduced along its rows, and then down the column of results. */
#include "numbers.h"

/* Bytes of a line that are compared at a time. */
#define STRETCH 2048
#define LARGEST_WINDOW 8

typedef int8_t Bytes __attribute__((vector_size(8)));
typedef int16_t Shorts __attribute__((vector_size(16)));

/* The part of a window that lies inside the input, and what the rest adds to an average. */
typedef struct {
    Word rows, columns, line_stride, pixel_stride;
    Word row_padding, column_padding;
} Window;

INLINE int64_t average(const Pooling *layer, const Window *window, int64_t sum) {
    sum += window->rows * window->column_padding + layer->kernel_x * window->row_padding;
    return shift_right(shift_right(sum * layer->reciprocal_x, 16) * layer->reciprocal_y, 16);
}

INLINE Shorts load_eight(const char *place) {
    Bytes bytes;
    memcpy(&bytes, place, sizeof bytes);
    return __builtin_convertvector(bytes, Shorts);
}

static void average_eight(const Pooling *layer, const Window *window, const char *from, char *to) {
    Shorts sums = {0};
    for (Word row = 0; row < window->rows; row++)
        for (Word column = 0; column < window->columns; column++)
            sums += load_eight(from + row * window->line_stride + column * window->pixel_stride);
    for (int lane = 0; lane < 8; lane++) to[lane] = (char)average(layer, window, sums[lane]);
}

static int64_t pool_integer(const Pooling *layer, const Window *window, const char *from, Word type) {
    int64_t result = layer->method == SUM ? 0 : load(from, type);
    for (Word row = 0; row < window->rows; row++)
        for (Word column = 0; column < window->columns; column++) {
            int64_t next = load(from + row * window->line_stride + column * window->pixel_stride, type);
            result = layer->method == SUM       ? result + next
                     : layer->method == MAXIMUM ? MAX(result, next)
                                                : MIN(result, next);
        }
    return layer->method == SUM ? average(layer, window, result) : result;
}

static Float combine(Word method, Float a, Float b) {
    return method == SUM ? add(WIDE_HALF, a, b) : extreme(HALF, a, b, method == MAXIMUM);
}

static Float pool_float(const Pooling *layer, const Window *window, const char *from) {
    int averaging = layer->method == SUM;
    Float result = 0;
    for (Word row = 0; row < window->rows; row++) {
        Float along = 0;
        for (Word column = 0; column < window->columns; column++) {
            Float next = (Float)load(from + row * window->line_stride + column * window->pixel_stride, FP16);
            next = flush_nan(HALF, next, layer->nan_to_zero);
            if (averaging) next = cast(WIDE_HALF, next, HALF);
            along = column ? combine(layer->method, along, next) : next;
        }
        if (averaging) along = add(WIDE_HALF, along, (Float)window->column_padding);
        result = row ? combine(layer->method, along, result) : along;
    }
    if (!averaging) return result;
    Float width = nearest(WIDE_HALF, (double)layer->kernel_x, 0);
    result = add(WIDE_HALF, result, multiply(WIDE_HALF, (Float)window->row_padding, width));
    result = multiply(WIDE_HALF, multiply(WIDE_HALF, result, (Float)layer->reciprocal_x), (Float)layer->reciprocal_y);
    return cast(HALF, result, WIDE_HALF);
}

static void pool_row(const Job *job, Word surface, Word y) {
    const Pooling layer = job->pooling;
    const Cube source = job->source, out = job->out;
    int in_eights = source.type == INT8 && layer.method == SUM && runs_of_eight(&source) && runs_of_eight(&out);
    Word top = y * layer.stride_y - layer.top;
    Window window = {.line_stride = source.line_stride, .pixel_stride = source.pixel_stride};
    window.rows = MIN(top + layer.kernel_y, source.height) - MAX(top, 0);
    window.row_padding = layer.pad_sums[layer.kernel_y - window.rows];
    const char *source_row = AT(source.address) + surface * source.surface_stride + MAX(top, 0) * source.line_stride;
    char *out_row = AT(out.address) + surface * out.surface_stride + y * out.line_stride;
    for (Word x = 0; x < out.width; x++) {
        Word left = x * layer.stride_x - layer.left;
        window.columns = MIN(left + layer.kernel_x, source.width) - MAX(left, 0);
        window.column_padding = layer.pad_sums[layer.kernel_x - window.columns];
        for (Word lane = 0; lane < out.atom; lane += in_eights ? 8 : 1) {
            const char *from = source_row + MAX(left, 0) * source.pixel_stride + lane * source.lane_stride;
            char *to = out_row + x * out.pixel_stride + lane * out.lane_stride;
            if (source.type == FP16)
                store(to, FP16, pool_float(&layer, &window, from));
            else if (!in_eights)
                store(to, out.type, pool_integer(&layer, &window, from, source.type));
            else
                average_eight(&layer, &window, from, to);
        }
    }
}

static void keep_larger(uint8_t *restrict best, const uint8_t *restrict next, Word count, uint8_t flip) {
    for (Word i = 0; i < count; i++) {
        uint8_t value = next[i] ^ flip;
        best[i] = MAX(best[i], value);
    }
}

/* The maximum or minimum of int8, whole lines at a time. Either is the maximum of unsigned bytes once bits are flipped,
 * which every processor has vectors for, and then padding is zero. */
static void pool_lines(const Job *job, Word surface, Word y) {
    const Pooling layer = job->pooling;
    const Cube source = job->source, out = job->out;
    const Word atom = out.atom, step = layer.stride_x * atom, top = y * layer.stride_y - layer.top;
    const Word most = (STRETCH / atom - layer.kernel_x) / layer.stride_x + 1;
    const uint8_t flip = layer.method == MAXIMUM ? 0x80 : 0x7F;
    const uint8_t *lines = (const uint8_t *)AT(source.address) + surface * source.surface_stride;
    char *to = AT(out.address) + surface * out.surface_stride + y * out.line_stride;
    uint8_t down[STRETCH], across[STRETCH];
    for (Word x = 0; x < out.width; x += most) {
        const Word count = MIN(most, out.width - x), size = (count - 1) * step + atom;
        const Word left = x * step - layer.left * atom, right = left + size + (layer.kernel_x - 1) * atom;
        const Word start = MAX(left, 0), end = MIN(right, source.width * atom);
        memset(down, 0, (size_t)(right - left));
        for (Word line = MAX(top, 0); line < MIN(top + layer.kernel_y, source.height); line++)
            keep_larger(down + (start - left), lines + line * source.line_stride + start, end - start, flip);
        memcpy(across, down, (size_t)size);
        for (Word column = 1; column < layer.kernel_x; column++) keep_larger(across, down + column * atom, size, 0);
        for (Word lane = 0; lane < atom; lane += 8)
            for (Word i = 0; i < count; i++) {
                uint64_t bytes;
                memcpy(&bytes, across + i * step + lane, sizeof bytes);
                bytes ^= flip * EVERY_BYTE;
                memcpy(to + (x + i) * out.pixel_stride + lane, &bytes, sizeof bytes);
            }
    }
}

void pool(const Job *job, Share share) {
    const Cube *source = &job->source;
    const int by_lines = source->type == INT8 && job->pooling.method != SUM && runs_of_eight(source) &&
                         runs_of_eight(&job->out) && source->pixel_stride == source->atom &&
                         source->atom * LARGEST_WINDOW <= STRETCH;
    Word height = job->out.height, rows = job->out.surfaces * height;
    for (Word row = share_start(share, rows); row < share_end(share, rows); row++)
        (by_lines ? pool_lines : pool_row)(job, row / height, row % height);
}
