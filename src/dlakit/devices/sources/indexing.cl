// A table is outer x entries x inner, and what is taken from it outer x count x inner. Both are dense.

KERNEL take_entries(int outer, int entries, int count, int inner, GLOBAL float *taken, GLOBAL const float *table,
                    GLOBAL const float *indices) {
    int i = GLOBAL_ID % inner, index = GLOBAL_ID / inner % count, block = GLOBAL_ID / inner / count;
    if (block < outer) taken[GLOBAL_ID] = table[(block * entries + (int)indices[index]) * inner + i];
}

// One work-item owns a whole column of the table, so that repeated indices need no atomic sums.
KERNEL add_to_entries(int outer, int entries, int count, int inner, GLOBAL const float *taken, GLOBAL float *table,
                      GLOBAL const float *indices) {
    int i = GLOBAL_ID % inner, block = GLOBAL_ID / inner;
    if (block >= outer) return;
    for (int index = 0; index < count; index++)
        table[(block * entries + (int)indices[index]) * inner + i] += taken[(block * count + index) * inner + i];
}
