/* Cuts a layer into blocks, and runs SDP alone. */
#include "blocks.h"

static Word first_pixel(const Cube *out, Word index) { return out->height * out->width * index / pixel_blocks(out); }

static int pixel_count(const Cube *out, Word index) {
    return (int)(first_pixel(out, index + 1) - first_pixel(out, index));
}

void list_pixels(ptrdiff_t *offsets, const Cube *out, Word index, Word line_stride, Word pixel_stride) {
    Word first = first_pixel(out, index), width = out->width, x = first % width, row = first / width * line_stride;
    int count = pixel_count(out, index), pixel = 0;
    if (line_stride == width * pixel_stride) width = INT32_MAX; /* rows with no gaps are one run */
    for (; pixel < count; x = 0, row += line_stride) {
        int end = (int)MIN(count, pixel + width - x);
        for (Word offset = row + x * pixel_stride; pixel < end; offset += pixel_stride) offsets[pixel++] = offset;
    }
    for (; pixel % PIXEL_GROUP; pixel++) offsets[pixel] = offsets[count - 1];
}

static void list_channels(Stream *stream, const Cube *cube, Word first, int count) {
    char *surface = AT(cube->address) + first / cube->atom * cube->surface_stride;
    const Word atom = cube->atom, surface_stride = cube->surface_stride, lane_stride = cube->lane_stride;
    Word lane = first % atom;
    stream->type = cube->type;
    for (int channel = 0; channel < count; channel++, lane++) {
        if (lane == atom) lane = 0, surface += surface_stride;
        stream->channels[channel] = surface + lane * lane_stride;
    }
}

void select_channels(Block *block, const Job *job, Word first) {
    int count = block->channels = (int)MIN(BLOCK_CHANNELS, lanes(&job->out) - first);
    block->sdp = &job->sdp;
    list_channels(&block->out, &job->out, first, count);
    for (int index = 0; index < OPERANDS; index++) {
        const Operand *operand = &job->sdp.operands[index];
        Stream *stream = &block->streams[index];
        double *constants = block->constants[index];
        if (!job->sdp.units[index / 2].present) continue;
        if (operand->kind >= PER_CHANNEL) list_channels(stream, &operand->cube, first, count);
        if (operand->kind == PER_CHANNEL) {
            const Word type = stream->type;
            for (int channel = 0; channel < count; channel++)
                constants[channel] = load(stream->channels[channel], type);
        } else {
            const double number = operand->kind == NUMBER ? (double)operand->number : 1;
            for (int channel = 0; channel < count; channel++) constants[channel] = number;
        }
    }
}

void select_pixels(Block *block, const Job *job, Word index) {
    block->pixels = pixel_count(&job->out, index);
    list_pixels(block->out.pixels, &job->out, index, job->out.line_stride, job->out.pixel_stride);
    for (int which = 0; which < OPERANDS; which++) {
        const Cube *cube = &job->sdp.operands[which].cube;
        if (job->sdp.operands[which].kind == PER_ELEMENT)
            list_pixels(block->streams[which].pixels, &job->out, index, cube->line_stride, cube->pixel_stride);
    }
}

void pointwise(const Job *job, Share share) {
    Block block;
    Finish *finish = finisher(job);
    Word across = pixel_blocks(&job->out), total = block_count(&job->out), start = share_start(share, total);
    block.truncate = 0;
    for (Word number = start; number < share_end(share, total); number++) {
        Word first = number / across * BLOCK_CHANNELS, index = number % across;
        if (number == start || index == 0) {
            select_channels(&block, job, first);
            list_channels(&block.in, &job->source, first, block.channels);
        }
        select_pixels(&block, job, index);
        list_pixels(block.in.pixels, &job->out, index, job->source.line_stride, job->source.pixel_stride);
        finish(&block);
    }
}
