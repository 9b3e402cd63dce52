/* AVX2 with FMA. Its byte multiply-add saturates, so input and weights are widened to 16 bits beforehand.
 * Weights lie as [16 kernels at a time][pair of channels][kernel][2]. */
#include "jobs.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 4
typedef __m256d Doubles;

#define vector_of _mm256_set1_pd
#define vector_load _mm256_loadu_pd
#define vector_fma _mm256_fmadd_pd
#define vector_min _mm256_min_pd
#define vector_max _mm256_max_pd

TARGET INLINE Doubles vector_if_negative(Doubles test, Doubles then, Doubles otherwise) {
    return _mm256_blendv_pd(otherwise, then, _mm256_cmp_pd(test, _mm256_setzero_pd(), _CMP_LT_OQ));
}

TARGET INLINE Doubles vector_from_int32(const char *place) {
    return _mm256_cvtepi32_pd(_mm_loadu_si128((const void *)place));
}

TARGET INLINE Doubles vector_from_int16(const char *place) {
    return _mm256_cvtepi32_pd(_mm_cvtepi16_epi32(_mm_loadl_epi64((const void *)place)));
}

TARGET INLINE Doubles vector_from_int8(const char *place) {
    return _mm256_cvtepi32_pd(_mm_cvtepi8_epi32(_mm_cvtsi32_si128(load(place, INT32))));
}

TARGET INLINE void vector_store_low_bytes(char *place, Doubles values) {
    __m256i words = _mm256_permutevar8x32_epi32(_mm256_castpd_si256(values), _mm256_setr_epi32(0, 2, 4, 6, 0, 0, 0, 0));
    int32_t bytes = _mm_cvtsi128_si32(_mm_shuffle_epi8(_mm256_castsi256_si128(words), _mm_cvtsi32_si128(0x0C080400)));
    memcpy(place, &bytes, sizeof bytes);
}

#include "half_pass.h"
#include "vector_sdp.h"

#define TILE_PIXELS 5

/* Keeps a sum in its register: compilers otherwise reorder the additions and run out of registers. */
TARGET INLINE __m256i add_products(__m256i sum, __m256i data, __m256i weights) {
    sum = _mm256_add_epi32(sum, _mm256_madd_epi16(data, weights));
    __asm__("" : "+x"(sum));
    return sum;
}

TARGET INLINE void multiply_tile(const Products *products, int first, int kernel, const int pixels) {
    const Convolution *layer = products->layer;
    const __m256i *weights = (const __m256i *)(products->weights + kernel * layer->bytes_per_kernel);
    const char *windows[TILE_PIXELS];
    __m256i low[TILE_PIXELS], high[TILE_PIXELS];
    UNROLLED (int p = 0; p < pixels; p++) {
        windows[p] = products->input + products->windows[first + p];
        low[p] = high[p] = _mm256_setzero_si256();
    }
    for (Word row = 0; row < layer->tap_rows; row++)
        for (Word column = 0; column < layer->tap_columns; column++) {
            Word offset = 2 * (row * layer->row_step + column * layer->column_step), end = offset + 2 * layer->depth;
            for (; offset < end; offset += 4, weights += 2) {
                __m256i low_weights = weights[0], high_weights = weights[1];
                UNROLLED (int p = 0; p < pixels; p++) {
                    __m256i data = _mm256_set1_epi32(load(windows[p] + offset, INT32));
                    low[p] = add_products(low[p], data, low_weights);
                    high[p] = add_products(high[p], data, high_weights);
                }
            }
        }
    UNROLLED (int p = 0; p < pixels; p++) {
        _mm256_store_si256((__m256i *)&products->sums[first + p][kernel], low[p]);
        _mm256_store_si256((__m256i *)&products->sums[first + p][kernel + 8], high[p]);
    }
}

TARGET static void multiply_int8(const Products *products) {
    for (int kernel = 0; kernel < products->kernels; kernel += 16) {
        int pixel = 0;
        for (; pixel + TILE_PIXELS <= products->pixels; pixel += TILE_PIXELS)
            multiply_tile(products, pixel, kernel, TILE_PIXELS);
        for (; pixel + 2 <= products->pixels; pixel += 2) multiply_tile(products, pixel, kernel, 2);
        if (pixel < products->pixels) multiply_tile(products, pixel, kernel, 1);
    }
}

const Path avx2_path = {multiply_int8, finish_int8, multiply_fp16};
#endif
