/* Table look-up. SDP and CDP find an entry in the same way, but interpolate and extrapolate differently. */
#include "numbers.h"

#define FRACTION_BITS 35
#define CDP_FRACTION_BITS 16

enum { UNDER, INSIDE, OVER };

/* Between two entries, or beyond the end whose entry is `left`. */
typedef struct {
    const Table *table;
    int side;
    int64_t left, right, fraction;
} Place;

INLINE Place locate(const Table *table, double distance) {
    const int16_t *entries = (const int16_t *)AT(table->entries);
    Word index = -1;
    double part = 0;
    if (distance > 0 && table->exponential) {
        index = floor_log2(distance) - table->index_shift;
        part = distance * power_of_two(-floor_log2(distance)) - 1;
    } else if (distance > 0) {
        double steps = MIN(distance * power_of_two(-table->index_shift), (double)table->last);
        index = (Word)steps;
        part = steps - (double)index;
    }
    if (index < 0) return (Place){table, UNDER, entries[0], 0, 0};
    if (index >= table->last) return (Place){table, OVER, entries[table->last], 0, 0};
    return (Place){table, INSIDE, entries[index], entries[index + 1], (int64_t)(part * power_of_two(FRACTION_BITS))};
}

INLINE Place choose(const Lut *lut, double le_distance, double lo_distance) {
    Place le = locate(&lut->le, le_distance), lo = locate(&lut->lo, lo_distance);
    Word use_lo = lut->lo_on_hybrid;
    if (le.side == lo.side && le.side != INSIDE)
        use_lo = le.side == UNDER ? lut->lo_on_underflow : lut->lo_on_overflow;
    else if ((le.side == INSIDE) != (lo.side == INSIDE))
        use_lo = lo.side == INSIDE;
    return use_lo ? lo : le;
}

INLINE Place integer_place(const Lut *lut, int64_t value) {
    return choose(lut, (double)(value - lut->le.start), (double)(value - lut->lo.start));
}

/* `gap` lies between the table's start and its first entry. */
static int64_t extend(Place place, int64_t value, int64_t gap) {
    const Table *table = place.table;
    Slope slope = place.side == UNDER ? table->underflow : table->overflow;
    int64_t rise = (value - (place.side == UNDER ? table->start + gap : table->end)) * slope.scale;
    return place.left +
           (slope.shift < 0 ? shift_left(rise, -slope.shift) : saturate(shift_right(rise, slope.shift), 32));
}

int64_t sdp_integer_lut(const Lut *lut, int64_t value) {
    Place place = integer_place(lut, value);
    if (place.side == INSIDE) {
        int64_t weighted = place.left * ((int64_t)1 << FRACTION_BITS) + (place.right - place.left) * place.fraction;
        return shift_right(weighted, FRACTION_BITS);
    }
    Word shift = place.table->index_shift;
    return saturate(extend(place, value, place.table->exponential && shift > 0 ? (int64_t)1 << shift % 32 : 0), 32);
}

int64_t cdp_integer_lut(const Lut *lut, int64_t value) {
    Place place = integer_place(lut, value);
    if (place.side == INSIDE) {
        int64_t fraction = place.fraction >> (FRACTION_BITS - CDP_FRACTION_BITS);
        return place.left + shift_right((place.right - place.left) * fraction, CDP_FRACTION_BITS);
    }
    Word shift = place.table->index_shift;
    int64_t gap = place.table->exponential && shift >= 0 ? (int64_t)1 << MIN(shift, 40) : 0;
    return saturate(extend(place, value, gap), 16);
}

static double float_distance(const Table *table, Float value) {
    Float distance = subtract(SINGLE, value, (Float)table->start);
    return is_nan(SINGLE, distance) ? 0 : value_of(SINGLE, distance);
}

static Place float_place(const Lut *lut, Float value) {
    return choose(lut, float_distance(&lut->le, value), float_distance(&lut->lo, value));
}

static Float widen(int64_t half) { return cast(WIDE_HALF, (uint16_t)half, HALF); }

static Float float_rise(Place place, Float value) {
    const Table *table = place.table;
    Float edge = (Float)(place.side == UNDER ? table->start : table->end);
    if (place.side == UNDER && table->exponential)
        edge = add(SINGLE, edge, nearest(SINGLE, power_of_two(table->index_shift), 0));
    Float scale = widen(place.side == UNDER ? table->underflow.scale : table->overflow.scale);
    return multiply(WIDE_HALF, cast(WIDE_HALF, subtract(SINGLE, value, edge), SINGLE), scale);
}

Float sdp_float_lut(const Lut *lut, Float value) {
    Place place = float_place(lut, value);
    if (place.side != INSIDE) return add(WIDE_HALF, widen(place.left), float_rise(place, value));
    double part = (double)place.fraction * power_of_two(-FRACTION_BITS);
    Float left = multiply(WIDE_HALF, nearest(WIDE_HALF, 1 - part, 0), widen(place.left));
    return add(WIDE_HALF, left, multiply(WIDE_HALF, nearest(WIDE_HALF, part, 0), widen(place.right)));
}

Float cdp_float_lut(const Lut *lut, Float value) {
    Place place = float_place(lut, value);
    if (place.side != INSIDE) return add(WIDE_HALF, float_rise(place, value), widen(place.left));
    double part = (double)(place.fraction >> (FRACTION_BITS - CDP_FRACTION_BITS)) * power_of_two(-CDP_FRACTION_BITS);
    Float step = subtract(SINGLE, cast(SINGLE, (uint16_t)place.right, HALF), cast(SINGLE, (uint16_t)place.left, HALF));
    Float rise = multiply(WIDE_HALF, cast(WIDE_HALF, step, SINGLE), nearest(WIDE_HALF, part, 0));
    return add(WIDE_HALF, rise, widen(place.left));
}
