/* The search for nearest points with AVX2. */
#include "nearest.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define PATH nearest_avx2
#define LANES 8
#define TILE_ROWS 2
typedef int32_t Lanes __attribute__((vector_size(32), may_alias));
typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));

TARGET INLINE Lanes add_products(Lanes sums, int32_t two, Lanes pairs) {
    return sums + (Lanes)_mm256_madd_epi16(_mm256_set1_epi32(two), (__m256i)pairs);
}

TARGET INLINE uint32_t lanes_below(Floats values, float limit) {
    return _mm256_movemask_ps(_mm256_cmp_ps(values, _mm256_set1_ps(limit), _CMP_LT_OQ));
}

TARGET INLINE Floats floats_min(Floats a, Floats b) { return _mm256_min_ps(a, b); }

TARGET INLINE float least_lane(Floats values) {
    __m128 least = _mm_min_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    least = _mm_min_ps(least, _mm_movehl_ps(least, least));
    return _mm_cvtss_f32(_mm_min_ss(least, _mm_movehdup_ps(least)));
}

TARGET INLINE double sum_of_lanes(__m256d values) { return (values[0] + values[2]) + (values[1] + values[3]); }

#include "nearest_search.h"
#endif
