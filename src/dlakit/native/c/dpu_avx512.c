/* The DPU with AVX-512 VNNI, which multiplies unsigned inputs by signed weights. */
#include "blocks.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,avx512vnni")))
#define RUN run_dpu_avx512
#define LANES 16
#define INPUT_OFFSET 128
typedef int32_t Lanes __attribute__((vector_size(64)));
typedef uint8_t Factor;

TARGET INLINE Lanes widen(const int8_t *place) {
    return (Lanes)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)place));
}

TARGET INLINE void narrow(int8_t *place, Lanes values) {
    _mm_storeu_si128((void *)place, _mm512_cvtepi32_epi8((__m512i)values));
}

TARGET INLINE Lanes lanes_min(Lanes a, Lanes b) { return (Lanes)_mm512_min_epi32((__m512i)a, (__m512i)b); }
TARGET INLINE Lanes lanes_max(Lanes a, Lanes b) { return (Lanes)_mm512_max_epi32((__m512i)a, (__m512i)b); }

/* With the intrinsic, GCC copies every sum to another register and back on each step. */
TARGET INLINE Lanes add_products(Lanes sums, int32_t inputs, Lanes weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(_mm512_set1_epi32(inputs)), "v"(weights));
    return sums;
}

#include "dpu_engines.h"
#endif
