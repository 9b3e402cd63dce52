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

INLINE void accumulate(Total *total, Pass pass) {
    int room = headroom(pass.sum), exponent = pass.exponent - room + 51, gap = exponent - total->exponent;
    int64_t addend = times_two_to(pass.sum, room);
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

static Float nan_among(const uint16_t *halves, Float found) {
    for (int i = 0; i < PRODUCTS_PER_PASS && !found; i++)
        if (is_nan(HALF, halves[i])) found = cast(SINGLE, halves[i], HALF);
    return found;
}

void multiply_halves(const Products *products, const Path *path) {
    const Convolution *layer = products->layer;
    const int64_t *offsets = (const int64_t *)AT(layer->extra);
    int kernels = (int)MIN(products->kernels, layer->kernels - products->first_kernel);
    for (int pixel = 0; pixel < products->pixels; pixel++) {
        const uint16_t *window = (const uint16_t *)(products->input + products->windows[pixel]);
        Total totals[BLOCK_CHANNELS] = {0};
        for (Word start = 0; start < layer->bytes_per_kernel / 2; start += PRODUCTS_PER_PASS) {
            uint16_t data[PRODUCTS_PER_PASS];
            for (int i = 0; i < PRODUCTS_PER_PASS; i++)
                data[i] = offsets[start + i] < 0 ? 0 : window[offsets[start + i]];
            for (int kernel = 0; kernel < kernels; kernel++) {
                const uint16_t *weights =
                    (const uint16_t *)(products->weights + kernel * layer->bytes_per_kernel) + start;
                Pass pass = path->multiply_fp16(data, weights);
                if (pass.has_nan) totals[kernel].nan = nan_among(data, nan_among(weights, totals[kernel].nan));
                if (pass.sum) accumulate(&totals[kernel], pass);
            }
        }
        for (int kernel = 0; kernel < products->kernels; kernel++)
            products->sums[pixel][kernel] = (int32_t)to_single(totals[kernel]);
    }
}
