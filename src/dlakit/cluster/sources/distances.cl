// Squared distances in float32, as sums of squared differences, which cannot cancel.
// A work-group of SIDE x SIDE takes TILE rows against TILE points, and each work-item REACH x REACH of them.
// Every loop that holds a barrier runs alike for the whole group: what lies beyond the data is staged as zero.

#define REACH 4
#define TILE (SIDE * REACH)
#define DEPTH 16
#define PITCH (TILE + 1)
#define ITEM_ROW(i) (LOCAL_ID % SIDE + (i) * SIDE)
#define ITEM_POINT(j) (LOCAL_ID / SIDE + (j) * SIDE)

// `listed` names the rows to work on, and `first_row` is a place in it.
FUNCTION void tile_distances(GLOBAL const float *rows, GLOBAL const int *listed, int row_count, int first_row,
                             GLOBAL const float *points, int point_count, int first_point, int features,
                             SHARED_POINTER float *staged_rows, SHARED_POINTER float *staged_points, float *sums) {
    for (int i = 0; i < REACH * REACH; i++) sums[i] = 0.0f;
    for (int start = 0; start < features; start += DEPTH) {
        int depth = min(DEPTH, features - start);
        for (int place = LOCAL_ID; place < TILE * depth; place += GROUP) {
            int member = place / depth, feature = place % depth;
            int row = first_row + member, point = first_point + member;
            staged_rows[feature * PITCH + member] =
                row < row_count ? rows[listed[row] * features + start + feature] : 0.0f;
            staged_points[feature * PITCH + member] =
                point < point_count ? points[point * features + start + feature] : 0.0f;
        }
        BARRIER();
        for (int feature = 0; feature < depth; feature++) {
#pragma unroll
            for (int i = 0; i < REACH; i++) {
#pragma unroll
                for (int j = 0; j < REACH; j++) {
                    float difference =
                        staged_rows[feature * PITCH + ITEM_ROW(i)] - staged_points[feature * PITCH + ITEM_POINT(j)];
                    sums[i * REACH + j] += difference * difference;
                }
            }
        }
        BARRIER();
    }
}

// For each listed row: its nearest point, the distance to it, and the distance to the next.
KERNEL nearest_two(GLOBAL const float *rows, GLOBAL const int *listed, int row_count, GLOBAL const float *points,
                   int point_count, int features, GLOBAL int *labels, GLOBAL float *distances) {
    SHARED float staged_rows[DEPTH * PITCH], staged_points[DEPTH * PITCH];
    SHARED float item_best[SIDE * TILE], item_second[SIDE * TILE];
    SHARED int item_label[SIDE * TILE];
    float sums[REACH * REACH], best[REACH], second[REACH];
    int label[REACH], first_row = GROUP_ID * TILE;
    for (int i = 0; i < REACH; i++) {
        best[i] = second[i] = INFINITY;
        label[i] = 0;
    }
    for (int first_point = 0; first_point < point_count; first_point += TILE) {
        tile_distances(rows, listed, row_count, first_row, points, point_count, first_point, features, staged_rows,
                       staged_points, sums);
#pragma unroll
        for (int i = 0; i < REACH; i++) {
#pragma unroll
            for (int j = 0; j < REACH; j++) {
                int point = first_point + ITEM_POINT(j);
                float distance = point < point_count ? sums[i * REACH + j] : INFINITY;
                second[i] = fmin(second[i], fmax(best[i], distance));
                label[i] = distance < best[i] ? point : label[i];
                best[i] = fmin(best[i], distance);
            }
        }
    }
    for (int i = 0; i < REACH; i++) {
        int place = LOCAL_ID / SIDE * TILE + ITEM_ROW(i);
        item_best[place] = best[i];
        item_second[place] = second[i];
        item_label[place] = label[i];
    }
    BARRIER();
    for (int member = LOCAL_ID; member < TILE && first_row + member < row_count; member += GROUP) {
        float least = INFINITY, next = INFINITY;
        int winner = 0;
        for (int place = member; place < SIDE * TILE; place += TILE) {
            next = fmin(fmin(next, item_second[place]), fmax(least, item_best[place]));
            winner = item_best[place] < least ? item_label[place] : winner;
            least = fmin(least, item_best[place]);
        }
        labels[first_row + member] = winner;
        distances[first_row + member] = least;
        distances[row_count + first_row + member] = next;
    }
}

// Writes distances[point][row].
KERNEL all_distances(GLOBAL const float *rows, GLOBAL const int *listed, int row_count, GLOBAL const float *points,
                     int point_count, int features, GLOBAL float *distances) {
    SHARED float staged_rows[DEPTH * PITCH], staged_points[DEPTH * PITCH];
    float sums[REACH * REACH];
    int row_tiles = (row_count + TILE - 1) / TILE;
    int first_row = GROUP_ID % row_tiles * TILE, first_point = GROUP_ID / row_tiles * TILE;
    tile_distances(rows, listed, row_count, first_row, points, point_count, first_point, features, staged_rows,
                   staged_points, sums);
#pragma unroll
    for (int i = 0; i < REACH; i++) {
#pragma unroll
        for (int j = 0; j < REACH; j++) {
            int row = first_row + ITEM_ROW(i), point = first_point + ITEM_POINT(j);
            if (row < row_count && point < point_count) distances[point * row_count + row] = sums[i * REACH + j];
        }
    }
}
