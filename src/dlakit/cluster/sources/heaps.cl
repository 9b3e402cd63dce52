// Merges distances[point][row] into each row's nearest so far: heaps [slot][row], the farthest in slot 0.
KERNEL keep_nearest(GLOBAL const float *distances, GLOBAL const int *point_labels, int point_count, int row_count,
                    int slots, GLOBAL float *kept, GLOBAL int *labels) {
    int row = GLOBAL_ID;
    if (row >= row_count) return;
    float farthest = kept[row];
    for (int point = 0; point < point_count; point++) {
        float distance = distances[point * row_count + row];
        if (distance >= farthest) continue;
        int hole = 0;
        for (int child = 1; child < slots; child = 2 * hole + 1) {
            if (child + 1 < slots && kept[(child + 1) * row_count + row] > kept[child * row_count + row]) child++;
            if (kept[child * row_count + row] <= distance) break;
            kept[hole * row_count + row] = kept[child * row_count + row];
            labels[hole * row_count + row] = labels[child * row_count + row];
            hole = child;
        }
        kept[hole * row_count + row] = distance;
        labels[hole * row_count + row] = point_labels[point];
        farthest = kept[row];
    }
}
