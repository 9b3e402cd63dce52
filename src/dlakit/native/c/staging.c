/* Copies a convolution's input into a padded, channels-last form. */
#include "blocks.h"
#include "numbers.h"

#define PIXELS_PER_SWEEP 16

static void stage_padding(const Convolution *layer, char *place, Word pixels) {
    Word count = pixels * layer->pixel_pitch;
    if (layer->element_size == 1)
        memset(place, (uint8_t)(layer->pad_value ^ layer->flip), (size_t)count);
    else
        for (Word i = 0; i < count; i++) ((int16_t *)place)[i] = (int16_t)layer->pad_value;
}

INLINE void stage_eight(char *place, Word element_size, const char *source, uint64_t flip) {
    if (element_size == 1) {
        uint64_t bytes;
        memcpy(&bytes, source, sizeof bytes);
        bytes ^= flip;
        memcpy(place, &bytes, sizeof bytes);
    } else {
        int8_t bytes __attribute__((vector_size(8)));
        typedef int16_t Widened __attribute__((vector_size(16)));
        memcpy(&bytes, source, sizeof bytes);
        Widened widened = __builtin_convertvector(bytes, Widened);
        memcpy(place, &widened, sizeof widened);
    }
}

/* Stages the channels from `first` on. A pixel's last eight may spill into the next pixel or the row's slack, so they
 * are written first. */
INLINE void stage_eights(const Job *job, Word first, Word element_size, char *row, Word line, Word width) {
    const Convolution *layer = &job->convolution;
    const Cube *source = &job->source;
    const Word step = layer->pixel_pitch * element_size, pixel_stride = source->pixel_stride;
    const Word atom = source->atom, surface_stride = source->surface_stride;
    const Word last = (layer->channels - 1) / 8 * 8, last_lane = last % atom;
    const uint64_t flip = (uint64_t)layer->flip * EVERY_BYTE;
    const char *last_surface = channel_start(source, last - last_lane) + line;
    for (Word x = 0; x < width; x += PIXELS_PER_SWEEP) {
        Word count = MIN(PIXELS_PER_SWEEP, width - x), lane = last_lane;
        const char *surface = last_surface + x * pixel_stride;
        for (Word channel = last; channel >= first; channel -= 8, lane -= 8) {
            if (lane < 0) lane = atom - 8, surface -= surface_stride;
            char *to = row + x * step + channel * element_size;
            _Pragma("GCC unroll 4") for (Word i = 0; i < count; i++)
                stage_eight(to + i * step, element_size, surface + lane + i * pixel_stride, flip);
        }
    }
}

/* Pixels that are already as they will be staged, as in image mode or a single atom. */
static void stage_bytes(char *restrict row, const char *restrict source, Word count, char flip) {
    for (Word i = 0; i < count; i++) row[i] = source[i] ^ flip;
}

static void stage_row(const Job *job, char *row, Word line, Word width) {
    const Convolution *layer = &job->convolution;
    const Cube source = job->source;
    const Word channels = layer->channels, size = layer->element_size, pitch = layer->pixel_pitch;
    if (size == 1 && source.lane_stride == 1 && source.pixel_stride == pitch && channels <= source.atom) {
        stage_bytes(row, AT(source.address) + line, (width - 1) * pitch + channels, (char)layer->flip);
    } else if (source.type == INT8 && runs_of_eight(&source)) {
        const Path *path = path_of(job);
        Word bulk = size == 1 && path->stage_bulk ? path->stage_bulk(job, NULL, line, width) : 0;
        if (size == 2)
            stage_eights(job, 0, 2, row, line, width);
        else if (bulk < channels)
            stage_eights(job, bulk, 1, row, line, width);
        if (bulk) path->stage_bulk(job, row, line, width);
    } else {
        for (Word channel = 0; channel < channels; channel++) {
            const char *from = channel_start(&source, channel) + line;
            for (Word x = 0; x < width; x++) {
                int32_t value = load(from + x * source.pixel_stride, source.type);
                if (source.type == FP16) value = (int32_t)flush_nan(HALF, (Float)value, layer->nan_to_zero);
                store(row + (x * pitch + channel) * size, size == 1 ? INT8 : INT16, value ^ layer->flip);
            }
        }
    }
}

void stage_input(const Job *job, char *scratch, Share share) {
    const Convolution *layer = &job->convolution;
    Word step = layer->pixel_pitch * layer->element_size, left = MIN(layer->left, layer->columns);
    for (Word index = share_start(share, layer->rows); index < share_end(share, layer->rows); index++) {
        char *row = scratch + index * layer->pitch * layer->element_size;
        Word y = index - layer->top;
        Word width = y >= 0 && y < job->source.height ? MIN(job->source.width, layer->columns - left) : 0;
        if (left) stage_padding(layer, row, left);
        if (width) stage_row(job, row + left * step, y * job->source.line_stride, width);
        if (left + width < layer->columns)
            stage_padding(layer, row + (left + width) * step, layer->columns - left - width);
    }
}
