/* Adds the passes of an fp16 convolution, in a float with a 40-bit two's-complement mantissa. */
#include "blocks.h"
#include "numbers.h"

#define MANTISSA_BITS 40
#define MANTISSA_SIGN ((int64_t)1 << (MANTISSA_BITS - 1))

typedef struct {
    int64_t mantissa;
    int exponent;
    Float nan; /* the first one met, or 0 */
} Total;

/* How far left a mantissa can go before its sign changes. */
INLINE int headroom(int64_t mantissa) { return __builtin_clrsbll(mantissa) - (64 - MANTISSA_BITS); }
INLINE int64_t times_two_to(int64_t value, int shift) { return (int64_t)((uint64_t)value << shift); }

INLINE void accumulate(Total *total, int64_t addend, int addend_exponent) {
    int room = headroom(addend), exponent = addend_exponent - room + 51, gap = exponent - total->exponent;
    addend = times_two_to(addend, room);
    int64_t large = gap > 0 ? addend : total->mantissa, small = gap > 0 ? total->mantissa : addend;
    exponent = MAX(exponent, total->exponent);
    gap = MAX(gap, -gap);
    if (gap > MANTISSA_BITS) small = gap = 0;
    int64_t sum = large + (small >> gap);
    /* The bits that were shifted out, at the top of a word. */
    uint64_t tail = (uint64_t)small << 1 << (63 - gap);

    room = headroom(sum);
    if (room < 0) {
        tail = (uint64_t)sum << 63 | tail >> 1;
        sum >>= 1;
    } else {
        sum = times_two_to(sum, room) + (int64_t)(tail >> 1 >> (63 - room));
        tail <<= room;
    }
    sum += tail >> 63 && (sum >= 0 || tail << 1);
    int carried = sum == MANTISSA_SIGN;
    total->mantissa = sum >> carried;
    total->exponent = sum ? exponent - room + carried : 0;
}

static Float to_single(Total total) {
    if (total.nan || !total.mantissa) return total.nan;
    int64_t size = MAX(total.mantissa, -total.mantissa);
    return ((Float)(total.exponent + 63) << 23) + (Float)((size + (1 << 14)) >> 15) +
           ((Float)(total.mantissa < 0) << 31);
}

static void note_nan(Total *total, Float half) {
    if (!total->nan && is_nan(HALF, half)) total->nan = cast(SINGLE, half, HALF);
}

/* Weights lie as [up to 64 kernels at a time][pass][multiplier][kernel]. */
static void add_pass(const Products *products, const Path *path, const uint16_t *window, Word start, Total *totals) {
    const int64_t *offsets = (const int64_t *)AT(products->layer->extra) + start;
    const int kernels = products->kernels;
    const uint16_t *weights = (const uint16_t *)products->weights + start * kernels;
    if (products->layer->nan_weights)
        for (int i = 0; i < PRODUCTS_PER_PASS * kernels; i++) note_nan(&totals[i % kernels], weights[i]);
    Pass pass;
    int active = 0;
    for (int i = 0; i < PRODUCTS_PER_PASS; i++) {
        uint16_t data = offsets[i] < 0 ? 0 : window[offsets[i]];
        if (is_nan(HALF, data))
            for (int kernel = 0; kernel < kernels; kernel++) note_nan(&totals[kernel], data);
        pass.data[active] = data;
        pass.weights[active] = weights + i * kernels;
        active += magnitude(HALF, data) != 0;
    }
    pass.kernels = kernels;
    pass.active = active;
    path->multiply_fp16(&pass);
    for (int kernel = 0; kernel < kernels; kernel++)
        if (pass.sums[kernel]) accumulate(&totals[kernel], pass.sums[kernel], pass.exponents[kernel]);
}

void multiply_halves(const Products *products, const Path *path) {
    const Convolution *layer = products->layer;
    for (int pixel = 0; pixel < products->pixels; pixel++) {
        const uint16_t *window = (const uint16_t *)(products->input + products->windows[pixel]);
        Total totals[BLOCK_CHANNELS] = {0};
        for (Word start = 0; start < layer->bytes_per_kernel / 2; start += PRODUCTS_PER_PASS)
            add_pass(products, path, window, start, totals);
        /* Beyond the last kernel there is no multiplier, so not even a NaN gets through. */
        for (int kernel = 0; kernel < products->kernels; kernel++)
            products->sums[pixel][kernel] =
                products->first_kernel + kernel < layer->kernels ? (int32_t)to_single(totals[kernel]) : 0;
    }
}
