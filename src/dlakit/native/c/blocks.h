/* Convolution and SDP work on a block at a time: up to 64 channels of up to 56 pixels, which stays in the L1 cache. */
#pragma once

#include "jobs.h"

#define BLOCK_CHANNELS 64
#define BLOCK_PIXELS 56
/* Vector code takes this many pixels at once. Lists of pixels are filled up to a multiple by repeating the last. */
#define PIXEL_GROUP 7
#define PRODUCTS_PER_PASS 64

/* Where a block's part of a cube lies: an element is at channels[c] + pixels[p]. */
typedef struct {
    Word type;
    char *channels[BLOCK_CHANNELS];
    ptrdiff_t pixels[BLOCK_PIXELS];
} Stream;

typedef struct {
    const Sdp *sdp;
    int channels, pixels;
    Word truncate; /* a right shift that the input is still owed */
    Stream in, out;
    Stream streams[OPERANDS];                   /* per-element operands */
    double constants[OPERANDS][BLOCK_CHANNELS]; /* the others; 1 for an absent multiplier */
} Block;

/* One block of a convolution, before SDP. */
typedef struct {
    const Convolution *layer;
    const char *input;
    const ptrdiff_t *windows; /* each pixel's first byte in the input */
    int pixels, kernels;      /* kernels are a multiple of 16 */
    const char *weights;
    Word first_kernel;
    const char *prefetch; /* the weights that come next, or NULL */
    int32_t (*sums)[BLOCK_CHANNELS];
} Products;

/* One pass of the fp16 multipliers, for each kernel of a block. Only the multipliers with non-zero data are listed. */
typedef struct {
    int kernels, active;
    uint16_t data[PRODUCTS_PER_PASS];
    const uint16_t *weights[PRODUCTS_PER_PASS]; /* one for each kernel */
    /* The result: sum * 2^(exponent - 50). */
    int64_t sums[BLOCK_CHANNELS];
    int32_t exponents[BLOCK_CHANNELS];
} Pass;

/* What each instruction set does in its own way. */
typedef struct {
    void (*multiply_int8)(const Products *);
    void (*finish_int8)(const Block *); /* BS, BN and the converter; NULL leaves them to the general code */
    void (*multiply_fp16)(Pass *);
} Path;

extern const Path portable_path, avx2_path, avx512_vnni_path;

const Path *path_of(const Job *job);
void multiply_int16(const Products *products);
void multiply_halves(const Products *products, const Path *path);

/* Blocks are numbered channels first. This is how many there are for the same channels. */
INLINE Word pixel_blocks(const Cube *out) { return ceil_div(out->height * out->width, BLOCK_PIXELS); }
INLINE Word block_count(const Cube *out) { return ceil_div(lanes(out), BLOCK_CHANNELS) * pixel_blocks(out); }

void list_pixels(ptrdiff_t *offsets, const Cube *out, Word index, Word line_stride, Word pixel_stride);
void select_channels(Block *block, const Job *job, Word first);
void select_pixels(Block *block, const Job *job, Word index);

typedef void Finish(const Block *);
Finish *finisher(const Job *job);
