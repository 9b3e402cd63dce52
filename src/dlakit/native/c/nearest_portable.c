/* The search for nearest points on any processor, in the compiler's own vectors. */
#include "nearest.h"

#define TARGET
#define PATH nearest_portable
#define LANES 4
#define TILE_ROWS 2
typedef int32_t Lanes __attribute__((vector_size(16), may_alias));
typedef uint32_t Unsigned __attribute__((vector_size(16)));
typedef float Floats __attribute__((vector_size(16), aligned(4), may_alias));
typedef double TwoDoubles __attribute__((vector_size(16)));

INLINE Lanes add_products(Lanes sums, int32_t two, Lanes pairs) {
    return sums + ((Lanes)((Unsigned)pairs << 16) >> 16) * (int16_t)two + (pairs >> 16) * (two >> 16);
}

INLINE uint32_t lanes_below(Floats values, float limit) {
    Lanes bits = (values < limit) & (Lanes){1, 2, 4, 8};
    return bits[0] | bits[1] | bits[2] | bits[3];
}

INLINE Floats floats_min(Floats a, Floats b) {
    Lanes first = a < b;
    return (Floats)((first & (Lanes)a) | (~first & (Lanes)b));
}

INLINE float least_lane(Floats values) { return lesser(lesser(values[0], values[1]), lesser(values[2], values[3])); }
INLINE double sum_of_lanes(TwoDoubles values) { return values[0] + values[1]; }

#include "nearest_search.h"
