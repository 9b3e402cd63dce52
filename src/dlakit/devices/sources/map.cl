// A function of up to three arrays, element by element. An operand that starts at -1 is the number beside it.
KERNEL NAME(int operation, int count, Layout layout, GLOBAL float *out, GLOBAL const float *first, float a,
            GLOBAL const float *second, float b, GLOBAL const float *third, float c) {
    if (GLOBAL_ID >= count) return;
    Places at = locate(layout, GLOBAL_ID);
    if (layout.start[1] >= 0) a = first[at.of[1]];
    if (layout.start[2] >= 0) b = second[at.of[2]];
    if (layout.start[3] >= 0) c = third[at.of[3]];
    float result = 0.0f;
    switch (operation) { CASES }
    out[at.of[0]] = result;
}
