/* The DPU with AVX2. Its byte multiply-add saturates, so the factors are 16 bits wide. */
#include "blocks.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2")))
#define RUN run_dpu_avx2
#define LANES 8
#define INPUT_OFFSET 0
typedef int32_t Lanes __attribute__((vector_size(32)));
typedef int16_t Factor;

TARGET INLINE Lanes widen(const int8_t *place) {
    return (Lanes)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)place));
}

TARGET INLINE void narrow(int8_t *place, Lanes values) {
    __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values), _mm256_extracti128_si256((__m256i)values, 1));
    _mm_storel_epi64((void *)place, _mm_packs_epi16(halves, halves));
}

TARGET INLINE Lanes lanes_min(Lanes a, Lanes b) { return (Lanes)_mm256_min_epi32((__m256i)a, (__m256i)b); }
TARGET INLINE Lanes lanes_max(Lanes a, Lanes b) { return (Lanes)_mm256_max_epi32((__m256i)a, (__m256i)b); }

TARGET INLINE Lanes add_products(Lanes sums, int32_t inputs, Lanes weights) {
    return sums + (Lanes)_mm256_madd_epi16(_mm256_set1_epi32(inputs), (__m256i)weights);
}

#include "dpu_engines.h"
#endif
