/* The search for nearest points with AVX-512 VNNI. */
#include "nearest.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")))
#define PATH nearest_avx512
#define LANES 16
#define TILE_ROWS 8
typedef int32_t Lanes __attribute__((vector_size(64), may_alias));
typedef float Floats __attribute__((vector_size(64), aligned(4), may_alias));

/* With the intrinsic, GCC copies every sum to another register and back on each step. */
TARGET INLINE Lanes add_products(Lanes sums, int32_t two, Lanes pairs) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_epi32(two)), "v"(pairs));
    return sums;
}

TARGET INLINE uint32_t lanes_below(Floats values, float limit) {
    return _mm512_cmp_ps_mask(values, _mm512_set1_ps(limit), _CMP_LT_OQ);
}

TARGET INLINE Floats floats_min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
TARGET INLINE float least_lane(Floats values) { return _mm512_reduce_min_ps(values); }
TARGET INLINE double sum_of_lanes(__m512d values) { return _mm512_reduce_add_pd(values); }

#include "nearest_search.h"
#endif
