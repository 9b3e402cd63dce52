/* Cuts a layer into blocks, and runs SDP alone. */
#include "blocks.h"

/* Shares begin at multiples of this many pixels. */
#define SHARED_PIXELS 16
/* A block takes this many pixels, unless one could take all that are left. */
#define USUAL_PIXELS 48

static Word pieces_across(const Job *job) { return ceil_div(job->out.height * job->out.width, SHARED_PIXELS); }

static Range shared_pieces(const Job *job, Share share, Word group) {
    Word total = ceil_div(lanes(&job->out), group) * pieces_across(job);
    return (Range){share_start(share, total), share_end(share, total)};
}

Range shared_channels(const Job *job, Share share, Word group) {
    Range pieces = shared_pieces(job, share, group);
    return (Range){pieces.first / pieces_across(job) * group, ceil_div(pieces.end, pieces_across(job)) * group};
}

static int has_no_gaps(const Cube *cube) { return cube->line_stride == cube->width * cube->pixel_stride; }

static int is_one_line(const Job *job) {
    const Convolution *layer = &job->convolution;
    int whole = job->kind == CONVOLUTION ? window_line(layer) == job->out.width * window_step(layer)
                                         : has_no_gaps(&job->source);
    for (int index = 0; index < OPERANDS; index++)
        whole &= job->sdp.operands[index].kind != PER_ELEMENT || has_no_gaps(&job->sdp.operands[index].cube);
    return whole && has_no_gaps(&job->out);
}

Walk shared_pixels(const Job *job, Share share, Word group, Word first) {
    Range pieces = shared_pieces(job, share, group);
    Word before = first / group * pieces_across(job), total = job->out.height * job->out.width;
    Word start = MAX(pieces.first - before, 0) * SHARED_PIXELS, end = MIN((pieces.end - before) * SHARED_PIXELS, total);
    Word width = is_one_line(job) ? total : job->out.width;
    return (Walk){start / width, start % width, width, end - start};
}

void take_pixels(Pixels *pixels, Walk *walk) {
    int wanted = walk->left <= BLOCK_PIXELS ? (int)walk->left : USUAL_PIXELS;
    pixels->count = pixels->rows = 0;
    while (pixels->rows < wanted && pixels->count < BLOCK_RUNS)
        pixels->rows += take_run(pixels, walk, pixels->rows, RUN_PIXELS);
}

/* Lists every channel, or where vector code needs no more, the first of each eight. */
static void list_channels(Stream *stream, const Cube *cube, Word first, int count, int every) {
    char *surface = AT(cube->address) + first / cube->atom * cube->surface_stride;
    const Word atom = cube->atom, surface_stride = cube->surface_stride, lane_stride = cube->lane_stride;
    Word lane = first % atom;
    stream->type = cube->type;
    stream->row_stride = 0;
    stream->line_stride = cube->line_stride;
    stream->pixel_stride = stream->step = cube->pixel_stride;
    for (int channel = 0; channel < count; channel += every, lane += every) {
        if (lane == atom) lane = 0, surface += surface_stride;
        stream->channels[channel] = surface + lane * lane_stride;
    }
}

static void read_constants(double *restrict constants, const Operand *operand, Word first, int count) {
    const Cube *cube = &operand->cube;
    if (operand->kind != PER_CHANNEL) {
        const double number = operand->kind == NUMBER ? (double)operand->number : 1;
        for (int channel = 0; channel < count; channel++) constants[channel] = number;
        return;
    }
    Stream stream;
    const int usual = cube->type == INT16 && cube->atom % 8 == 0 && count % 8 == 0;
    list_channels(&stream, cube, first, count, usual ? 8 : 1);
    for (int channel = 0; usual && channel < count; channel += 8)
        UNROLLED (int i = 0; i < 8; i++)
            constants[channel + i] = load(stream.channels[channel] + i * cube->lane_stride, INT16);
    for (int channel = 0; !usual && channel < count; channel++)
        constants[channel] = load(stream.channels[channel], stream.type);
}

void select_sums(Block *block, int32_t *sums, int row_channels) {
    Stream *in = &block->in;
    in->type = INT32;
    in->line_stride = in->pixel_stride = 0;
    in->row_stride = in->step = row_channels * (Word)sizeof *sums;
    for (int channel = 0; channel < row_channels; channel++) in->channels[channel] = (char *)&sums[channel];
}

static int suits_vectors(const Job *job) {
    const Sdp *sdp = &job->sdp;
    int suits = path_of(job)->finish_in_steps && !sdp->floating && !sdp->units[EW].present;
    suits &= job->out.type == INT8 && runs_of_eight(&job->out);
    suits &= job->kind == CONVOLUTION || runs_of_eight(&job->source);
    for (int index = 0; index < OPERANDS; index++)
        suits &= sdp->operands[index].kind != PER_ELEMENT || runs_of_eight(&sdp->operands[index].cube);
    return suits;
}

void select_channels(Block *block, const Job *job, Word first, int most) {
    int count = block->channels = (int)MIN(most, lanes(&job->out) - first);
    block->sdp = &job->sdp;
    block->truncate = job->kind == CONVOLUTION && !job->convolution.wide ? job->convolution.truncate : 0;
    for (int index = 0; index < OPERANDS; index++)
        if (job->sdp.units[index / 2].present)
            read_constants(block->constants[index], &job->sdp.operands[index], first, count);
    block->vectors = suits_vectors(job);
    block->scaled = block->vectors && prepare_scaling(&block->scaling, block, job);
    const int every = block->scaled ? 8 : 1;
    list_channels(&block->out, &job->out, first, count, every);
    for (int index = 0; index < OPERANDS; index++)
        if (job->sdp.operands[index].kind == PER_ELEMENT)
            list_channels(&block->streams[index], &job->sdp.operands[index].cube, first, count, every);
}

void finish(const Block *block, const Path *path) {
    (block->scaled ? path->finish_scaled : block->vectors ? path->finish_in_steps : finish_by_element)(block);
}

/* Makes of the input what a convolution would hand on. */
INLINE void add_biases(int32_t (*sums)[BLOCK_CHANNELS], const Block *block, const Stream *source, const Word type) {
    for (const Run *run = block->pixels->runs; run < block->pixels->runs + block->pixels->count; run++)
        for (int channel = 0; channel < block->channels; channel += 8) {
            const char *restrict from = place_of(source, channel, run, 0);
            const int32_t *restrict biases = &block->scaling.biases[channel];
            for (int i = 0; i < run->count; i++, from += source->step) {
                int32_t *restrict to = &sums[run->row + i][channel];
                _Pragma("GCC unroll 1") for (int lane = 0; lane < 8; lane++) to[lane] =
                    biases[lane] + load(from + lane * (type == INT8 ? 1 : 2), type);
            }
        }
}

void pointwise(const Job *job, Share share) {
    _Alignas(64) int32_t sums[BLOCK_PIXELS + RUN_PIXELS][BLOCK_CHANNELS];
    Block block;
    Pixels pixels;
    Stream source;
    Range channels = shared_channels(job, share, BLOCK_CHANNELS);
    block.pixels = &pixels;
    for (Word first = channels.first; first < channels.end; first += BLOCK_CHANNELS) {
        select_channels(&block, job, first, BLOCK_CHANNELS);
        list_channels(block.scaled ? &source : &block.in, &job->source, first, block.channels, 1);
        if (block.scaled) select_sums(&block, sums[0], BLOCK_CHANNELS);
        for (Walk walk = shared_pixels(job, share, BLOCK_CHANNELS, first); walk.left;) {
            take_pixels(&pixels, &walk);
            if (block.scaled && source.type == INT8) add_biases(sums, &block, &source, INT8);
            if (block.scaled && source.type == INT16) add_biases(sums, &block, &source, INT16);
            finish(&block, path_of(job));
        }
    }
}
