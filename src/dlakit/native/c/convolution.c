/* Convolution: copy the input into a padded, channels-last form, then multiply and finish block by block. */
#include "blocks.h"
#include "numbers.h"

/* The byte multipliers of AVX-512 want unsigned input; the sums start from a value that takes this back. */
#define TO_UNSIGNED 0x8080808080808080u
#define PIXELS_PER_SWEEP 16

INLINE void stage_element(char *place, Word element_size, int32_t value) {
    store(place, element_size == 1 ? INT8 : INT16, element_size == 1 ? value ^ 0x80 : value);
}

static void stage_padding(const Convolution *layer, char *place, Word pixels) {
    Word count = pixels * layer->channels;
    if (layer->element_size == 1)
        memset(place, (uint8_t)(layer->pad_value ^ 0x80), (size_t)count);
    else
        for (Word i = 0; i < count; i++) ((int16_t *)place)[i] = (int16_t)layer->pad_value;
}

INLINE void stage_eight(char *place, Word element_size, const char *source) {
    if (element_size == 1) {
        uint64_t bytes;
        memcpy(&bytes, source, sizeof bytes);
        bytes ^= TO_UNSIGNED;
        memcpy(place, &bytes, sizeof bytes);
    } else {
        int8_t bytes __attribute__((vector_size(8)));
        typedef int16_t Widened __attribute__((vector_size(16)));
        memcpy(&bytes, source, sizeof bytes);
        Widened widened = __builtin_convertvector(bytes, Widened);
        memcpy(place, &widened, sizeof widened);
    }
}

/* The last run of a pixel may spill into the next pixel or the row's slack, so it is written first. */
INLINE void stage_runs(const Cube *source, Word channels, Word element_size, char *row, Word line, Word width) {
    const Word step = channels * element_size, pixel_stride = source->pixel_stride, last = (channels - 1) / 8 * 8;
    const Word atom = source->atom, surface_stride = source->surface_stride, last_lane = last % atom;
    const char *last_surface = channel_start(source, last - last_lane) + line;
    for (Word x = 0; x < width; x += PIXELS_PER_SWEEP) {
        Word count = MIN(PIXELS_PER_SWEEP, width - x), lane = last_lane;
        const char *surface = last_surface + x * pixel_stride;
        for (Word channel = last; channel >= 0; channel -= 8, lane -= 8) {
            if (lane < 0) lane = atom - 8, surface -= surface_stride;
            char *to = row + x * step + channel * element_size;
            _Pragma("GCC unroll 4") for (Word i = 0; i < count; i++)
                stage_eight(to + i * step, element_size, surface + lane + i * pixel_stride);
        }
    }
}

static void stage_row(const Job *job, char *row, Word line, Word width) {
    const Convolution *layer = &job->convolution;
    const Cube source = job->source;
    const Word channels = layer->channels, size = layer->element_size;
    if (source.type == INT8 && runs_of_eight(&source)) {
        if (size == 1)
            stage_runs(&source, channels, 1, row, line, width);
        else
            stage_runs(&source, channels, 2, row, line, width);
        return;
    }
    for (Word channel = 0; channel < channels; channel++) {
        const char *from = channel_start(&source, channel) + line;
        for (Word x = 0; x < width; x++) {
            int32_t value = load(from + x * source.pixel_stride, source.type);
            if (source.type == FP16) value = (int32_t)flush_nan(HALF, (Float)value, layer->nan_to_zero);
            stage_element(row + (x * channels + channel) * size, size, value);
        }
    }
}

void stage_input(const Job *job, char *scratch, Share share) {
    const Convolution *layer = &job->convolution;
    Word step = layer->channels * layer->element_size, left = MIN(layer->left, layer->columns);
    for (Word index = share_start(share, layer->rows); index < share_end(share, layer->rows); index++) {
        char *row = scratch + index * layer->pitch * layer->element_size;
        Word y = index - layer->top;
        Word width = y >= 0 && y < job->source.height ? MIN(job->source.width, layer->columns - left) : 0;
        stage_padding(layer, row, left);
        if (width) stage_row(job, row + left * step, y * job->source.line_stride, width);
        stage_padding(layer, row + (left + width) * step, layer->columns - left - width);
    }
}

void multiply_int16(const Products *products) {
    const Convolution *layer = products->layer;
    for (int pixel = 0; pixel < products->pixels; pixel++) {
        const int16_t *weights = (const int16_t *)products->weights;
        const int16_t *window = (const int16_t *)(products->input + products->windows[pixel]);
        for (int kernel = 0; kernel < products->kernels; kernel++) {
            int64_t sum = 0;
            for (Word row = 0; row < layer->tap_rows; row++)
                for (Word column = 0; column < layer->tap_columns; column++, weights += layer->depth) {
                    const int16_t *data = window + row * layer->row_step + column * layer->column_step;
                    for (Word i = 0; i < layer->depth; i++) sum += data[i] * weights[i];
                }
            products->sums[pixel][kernel] = (int32_t)saturate(shift_right(sum, layer->truncate), 32);
        }
    }
}

static void multiply_block(const Job *job, const Products *products) {
    if (job->source.type == FP16)
        multiply_halves(products, path_of(job));
    else if (job->convolution.wide)
        multiply_int16(products);
    else
        path_of(job)->multiply_int8(products);
}

void convolve(const Job *job, const char *scratch, Share share) {
    const Convolution *layer = &job->convolution;
    const Cube *out = &job->out;
    _Alignas(64) int32_t sums[BLOCK_PIXELS][BLOCK_CHANNELS];
    ptrdiff_t windows[BLOCK_PIXELS];
    Block block;
    Finish *finish = finisher(job);
    Products products = {.layer = layer, .input = scratch, .windows = windows, .sums = sums};
    block.truncate = layer->wide ? 0 : layer->truncate;
    block.in.type = INT32;
    for (int channel = 0; channel < BLOCK_CHANNELS; channel++) block.in.channels[channel] = (char *)&sums[0][channel];

    Word across = pixel_blocks(out), start = share_start(share, block_count(out)),
         end = share_end(share, block_count(out));
    Word packed_kernels = ceil_div(layer->kernels, 16) * 16;
    for (Word number = start; number < end; number++) {
        Word first = number / across * BLOCK_CHANNELS, index = number % across;
        products.prefetch = NULL;
        if (number == start || index == 0) {
            select_channels(&block, job, first);
            products.first_kernel = first;
            products.kernels = (int)MAX(0, MIN(BLOCK_CHANNELS, packed_kernels - first));
            products.weights = AT(layer->weights + first * layer->bytes_per_kernel);
            if (products.kernels < block.channels) memset(sums, 0, sizeof sums);
        }
        if (index == across - 1 && first + BLOCK_CHANNELS < packed_kernels)
            products.prefetch = products.weights + BLOCK_CHANNELS * layer->bytes_per_kernel;
        select_pixels(&block, job, index);
        products.pixels = block.pixels;
        for (int pixel = 0; pixel < BLOCK_PIXELS; pixel++)
            block.in.pixels[pixel] = MIN(pixel, products.pixels - 1) * (int)sizeof sums[0];
        list_pixels(windows, out, index, layer->stride_y * layer->pitch * layer->element_size,
                    layer->stride_x * layer->channels * layer->element_size);
        if (products.kernels) multiply_block(job, &products);
        finish(&block);
    }
}
