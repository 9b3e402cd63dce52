/* int8 convolution on AMX's tiles. Weights lie as [32 kernels at a time][four channels][kernel][4].
 *
 * A block is two strips of 16 windows by 32 kernels: four tiles of sums, fed by two of input and two of weights. A step
 * takes 64 bytes of each window, in four products of 16 cycles, and loads 4 KiB. The L2 cache gives half of that in the
 * time, so one operand must stay in the L1 cache while the other streams past it. The vector units would be idle
 * meanwhile, so each step also finishes a piece of the block before.
 */
#include "blocks.h"

#ifdef __x86_64__
#include "scaled_avx512.h"
#include "tiles.h"

#define KERNELS 32
#define SUM_BYTES (KERNELS * (Word)sizeof(int32_t))
#define WEIGHT_BYTES (4 * KERNELS)
/* Of an L1 cache of 48 KiB. */
#define MOST_RESIDENT_BYTES (32 << 10)
#define MOST_PREFETCHED_LINES 16

enum { SUMS_00, SUMS_01, SUMS_10, SUMS_11, DATA_0, DATA_1, WEIGHTS_0, WEIGHTS_1, TILES };

typedef struct {
    _Alignas(64) int32_t sums[2 * TILE_ROWS + RUN_PIXELS][KERNELS];
    Pixels pixels;
    const char *strips[2]; /* the second may be NULL */
} Patch;

/* A patch whose sums are stored, and how many of its pieces are finished. A piece is a run by 16 channels. */
typedef struct {
    const Patch *patch;
    int done, pieces;
} Pending;

typedef struct {
    const Convolution *layer;
    const char *weights;
    const int32_t *initial;
    int stream_weights, stream_data;
    Prefetch prefetch;
} Group;

/* A tile's rows are evenly spaced, so a strip runs on into the next line only if a whole number of windows, `gap`, lies
 * between. Their sums are made and ignored. */
static const char *take_strip(Patch *patch, Walk *walk, int first_row, int gap, const Convolution *layer,
                              const char *input) {
    if (!walk->left) return NULL;
    const char *start = input + walk->y * window_line(layer) + walk->x * window_step(layer);
    for (int row = 0; row < TILE_ROWS && walk->left;) {
        row += take_run(&patch->pixels, walk, first_row + row, TILE_ROWS - row);
        if (walk->x == 0) row += gap;
    }
    return start;
}

static int gap_between_lines(const Convolution *layer, Word width) {
    const Word spare = window_line(layer) - width * window_step(layer);
    return spare < 0 || spare % window_step(layer) ? TILE_ROWS : (int)MIN(spare / window_step(layer), TILE_ROWS);
}

TARGET INLINE void finish_piece(Pending *pending, const Block *block, const Constants *constants) {
    const int halves = block->channels > 16, channel = (pending->done & halves) * 16;
    const Run *run = &pending->patch->pixels.runs[pending->done++ >> halves];
    scale_run(constants, block, run, channel, (const char *)&pending->patch->sums[run->row][channel], SUM_BYTES);
}

#define LOAD(tile, streamed, place, stride)                                                                            \
    do {                                                                                                               \
        if (streamed)                                                                                                  \
            tile_stream(tile, place, stride);                                                                          \
        else                                                                                                           \
            tile_load(tile, place, stride);                                                                            \
    } while (0)

/* Tiles are not renamed, so each is loaded as late as it can be, and its last product is well behind by then. */
INLINE void multiply_step(const Group *group, const char *const strips[2], Word offset, Word stride,
                          const char *weights) {
    LOAD(WEIGHTS_0, group->stream_weights, weights, WEIGHT_BYTES);
    LOAD(DATA_0, group->stream_data, strips[0] + offset, stride);
    tile_multiply(SUMS_00, DATA_0, WEIGHTS_0);
    if (strips[1]) {
        LOAD(DATA_1, group->stream_data, strips[1] + offset, stride);
        tile_multiply(SUMS_10, DATA_1, WEIGHTS_0);
    }
    LOAD(WEIGHTS_1, group->stream_weights, weights + TILE_BYTES, WEIGHT_BYTES);
    tile_multiply(SUMS_01, DATA_0, WEIGHTS_1);
    if (strips[1]) tile_multiply(SUMS_11, DATA_1, WEIGHTS_1);
}

INLINE void prefetch_step(Prefetch *prefetch) {
    const Word end = MIN(prefetch->address + prefetch->step, prefetch->end);
    for (; prefetch->address < end; prefetch->address += CACHE_LINE) __builtin_prefetch(AT(prefetch->address), 0, 2);
}

TARGET INLINE void multiply_patch(Group *group, Patch *patch, Pending *pending, const Block *block,
                                  const Constants *constants) {
    const Convolution *layer = group->layer;
    const char *const strips[2] = {patch->strips[0], patch->strips[1]}, *weights = group->weights;
    const Word stride = window_step(layer);
    /* With no stride, every row starts from the same sums. */
    tile_load(SUMS_00, group->initial, 0);
    if (strips[1]) tile_load(SUMS_10, group->initial, 0);
    tile_load(SUMS_01, group->initial + 16, 0);
    if (strips[1]) tile_load(SUMS_11, group->initial + 16, 0);
    for (Word row = 0; row < layer->tap_rows; row++)
        for (Word column = 0; column < layer->tap_columns; column++) {
            Word offset = row * layer->row_step + column * layer->column_step, end = offset + layer->depth;
            for (; offset < end; offset += TILE_BYTES, weights += TILE_ROWS * WEIGHT_BYTES) {
                multiply_step(group, strips, offset, stride, weights);
                prefetch_step(&group->prefetch);
                /* At the first step, the last patch's sums are still on their way to the cache. */
                if (weights != group->weights && pending->done < pending->pieces)
                    finish_piece(pending, block, constants);
            }
        }
    tile_store(SUMS_00, &patch->sums[0][0], SUM_BYTES);
    if (strips[1]) tile_store(SUMS_10, &patch->sums[TILE_ROWS][0], SUM_BYTES);
    tile_store(SUMS_01, &patch->sums[0][16], SUM_BYTES);
    if (strips[1]) tile_store(SUMS_11, &patch->sums[TILE_ROWS][16], SUM_BYTES);
}

TARGET static void convolve_group(Group group, Block *block, Walk walk, const char *input) {
    const Constants constants = block->scaled ? constants_of(&block->scaling) : (Constants){0};
    const int gap = gap_between_lines(group.layer, walk.width);
    Patch patches[2];
    Pending pending = {0};
    for (int turn = 0; walk.left || pending.pieces; turn ^= 1) {
        Patch *patch = &patches[turn];
        patch->pixels.count = 0;
        for (int i = 0; i < 2; i++) patch->strips[i] = take_strip(patch, &walk, i * TILE_ROWS, gap, group.layer, input);
        if (patch->strips[0]) multiply_patch(&group, patch, &pending, block, &constants);
        while (pending.done < pending.pieces) finish_piece(&pending, block, &constants);
        if (block->scaled) {
            pending = (Pending){patch, 0, patch->pixels.count * (block->channels > 16 ? 2 : 1)};
        } else {
            block->pixels = &patch->pixels;
            select_sums(block, patch->sums[0], KERNELS);
            finish(block, &avx512_vnni_path);
        }
    }
}

void convolve_on_tiles(const Job *job, const char *scratch, Share share, const Job *next) {
    const Convolution *layer = &job->convolution;
    _Alignas(64) TileConfig config = {.palette = 1};
    _Alignas(64) int32_t initial[BLOCK_CHANNELS];
    Block block;
    Group group = {.layer = layer, .initial = initial};
    group.stream_weights = KERNELS * layer->bytes_per_kernel > MOST_RESIDENT_BYTES;
    /* Windows that overlap find their input in the cache. */
    group.stream_data = !group.stream_weights && layer->tap_rows * layer->tap_columns == 1;

    for (int tile = 0; tile < TILES; tile++) config.rows[tile] = TILE_ROWS, config.row_bytes[tile] = TILE_BYTES;
    tile_configure(&config);
    Range channels = shared_channels(job, share, KERNELS);
    for (Word first = channels.first; first < channels.end; first += KERNELS) {
        Walk walk = shared_pixels(job, share, KERNELS, first);
        if (!walk.left) continue;
        select_channels(&block, job, first, KERNELS);
        initial_sums(initial, &block, layer, first, KERNELS);
        group.weights = AT(layer->weights + first * layer->bytes_per_kernel);
        group.prefetch = weights_after(job, first, KERNELS, next);
        Word lines = ceil_div(TILE_ROWS * WEIGHT_BYTES / CACHE_LINE, ceil_div(walk.left, 2 * TILE_ROWS));
        group.prefetch.step = MIN(lines, MOST_PREFETCHED_LINES) * CACHE_LINE;
        convolve_group(group, &block, walk, scratch);
    }
    /* Otherwise the system saves 8 KiB more at each switch of threads, and the core sleeps less deeply. */
    tile_release();
}
#endif
