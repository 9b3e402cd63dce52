/* SDP's vector code for AArch64, where NEON and its fused multiply-add are always there. */
#include <arm_neon.h>

#include "blocks.h"

#define LANES 2
typedef float64x2_t Doubles;

#define vector_of vdupq_n_f64
#define vector_load vld1q_f64
#define vector_fma(a, b, c) vfmaq_f64(c, a, b)
#define vector_min vminq_f64
#define vector_max vmaxq_f64

INLINE Doubles vector_if_negative(Doubles test, Doubles then, Doubles otherwise) {
    return vbslq_f64(vcltzq_f64(test), then, otherwise);
}

INLINE Doubles vector_from_int32(const char *place) { return vcvtq_f64_s64(vmovl_s32(vld1_s32((const void *)place))); }
INLINE Doubles vector_from_int16(const char *place) { return (Doubles){load(place, INT16), load(place + 2, INT16)}; }
INLINE Doubles vector_from_int8(const char *place) { return (Doubles){load(place, INT8), load(place + 1, INT8)}; }

INLINE void vector_store_low_bytes(char *place, Doubles values) {
    place[0] = (char)vgetq_lane_u8(vreinterpretq_u8_f64(values), 0);
    place[1] = (char)vgetq_lane_u8(vreinterpretq_u8_f64(values), 8);
}

typedef struct {
    Doubles factors[4], rounder;
    float32x4_t scale;
    int32x4_t residual_shift;
    int8x8_t low, high;
} Constants;

INLINE Constants constants_of(const Scaling *scaling, int channel) {
    const double *factors = &scaling->factors[channel];
    return (Constants){{vld1q_f64(factors), vld1q_f64(factors + 2), vld1q_f64(factors + 4), vld1q_f64(factors + 6)},
                       vdupq_n_f64(scaling->rounder),
                       vdupq_n_f32(scaling->scale),
                       vdupq_n_s32(scaling->residual_shift),
                       vdup_n_s8(scaling->low),
                       vdup_n_s8(scaling->high)};
}

INLINE int16x4_t scale_four(const Constants *constants, const int32_t *sums, const Doubles *factors,
                            const int has_residual, int16x4_t residual) {
    int32x4_t halves[2];
    UNROLLED (int half = 0; half < 2; half++) {
        Doubles values = vector_from_int32((const char *)(sums + 2 * half));
        halves[half] = vreinterpretq_s32_f64(vfmaq_f64(constants->rounder, values, factors[half]));
    }
    int32x4_t units = vuzp1q_s32(halves[0], halves[1]);
    if (has_residual) units = vaddq_s32(units, vshlq_s32(vmovl_s16(residual), constants->residual_shift));
    float32x4_t rounded = vfmaq_f32(vdupq_n_f32(FLOAT_ROUNDER), vcvtq_f32_s32(units), constants->scale);
    return vqmovn_s32(vsubq_s32(vreinterpretq_s32_f32(rounded), vdupq_n_s32(FLOAT_ROUNDER_BITS)));
}

INLINE void scale_eight(const Constants *constants, const int32_t *sums, const int has_residual, const char *from,
                        char *to) {
    int16x8_t residual = has_residual ? vmovl_s8(vld1_s8((const int8_t *)from)) : vdupq_n_s16(0);
    int16x4_t low = scale_four(constants, sums, constants->factors, has_residual, vget_low_s16(residual));
    int16x4_t high = scale_four(constants, sums + 4, constants->factors + 2, has_residual, vget_high_s16(residual));
    vst1_s8((int8_t *)to, vmin_s8(vmax_s8(vqmovn_s16(vcombine_s16(low, high)), constants->low), constants->high));
}

#include "scaled_by_eights.h"
#include "vector_sdp.h"
