FUNCTION float combine(int kind, float a, float b) { return kind == 0 ? a + b : kind == 1 ? larger(a, b) : smaller(a, b); }

// Sums (kind 0), maxima (1) or minima (2). Each of `count` results is cut into `parts`, and `lanes` work-items, a
// power of two, share a part. The order of the terms is fixed, so a result is the same on every run.
KERNEL reduce_axes(int kind, int count, int length, int parts, int lanes, Layout kept, Layout reduced,
                   GLOBAL float *out, GLOBAL const float *x) {
    SHARED float partial[GROUP];
    int lane = LOCAL_ID % lanes, job = GROUP_ID * (GROUP / lanes) + LOCAL_ID / lanes, part = job / count;
    Places at = locate(kept, job % count);
    float result = kind == 0 ? 0.0f : kind == 1 ? -INFINITY : INFINITY;
    if (part < parts) {
        for (int term = part * lanes + lane; term < length; term += parts * lanes)
            result = combine(kind, result, x[at.of[1] + locate(reduced, term).of[0]]);
    }
    partial[LOCAL_ID] = result;
    for (int step = GROUP / 2; step > 0; step /= 2) {
        BARRIER();
        if (step < lanes && lane < step) partial[LOCAL_ID] = combine(kind, partial[LOCAL_ID], partial[LOCAL_ID + step]);
    }
    if (lane == 0 && part < parts) out[part * count + at.of[0]] = partial[LOCAL_ID];
}
