// How up to four arrays lie along shared axes, innermost first. layout.py fills it.
typedef struct {
    int rank;
    int size[AXES];
    int start[4];
    int stride[AXES][4];
} Layout;

typedef struct {
    int of[4];
} Places;

FUNCTION Places locate(const Layout layout, int index) {
    Places places;
    for (int array = 0; array < 4; array++) places.of[array] = layout.start[array];
#pragma unroll
    for (int axis = 0; axis < AXES; axis++) {
        if (axis < layout.rank) {
            int outer = axis + 1 < layout.rank ? index / layout.size[axis] : 0;
            int position = index - outer * layout.size[axis];
            for (int array = 0; array < 4; array++) places.of[array] += position * layout.stride[axis][array];
            index = outer;
        }
    }
    return places;
}

// As NumPy's, these keep a NaN, where fmax and fmin would hide it.
FUNCTION float larger(float a, float b) { return a > b || a != a ? a : b; }
FUNCTION float smaller(float a, float b) { return a < b || a != a ? a : b; }
