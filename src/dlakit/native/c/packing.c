/* Puts int8 weights into the order that a path reads. */
#include "jobs.h"

/* So many kernels are copied side by side, which fills whole cache lines. */
#define SIDE_BY_SIDE 16
#define CHUNK 256

typedef struct {
    Word values, kernels, runs, depth; /* a kernel is `runs` of `depth` weights */
    Word packed, packed_kernels, packed_depth, group, element_size;
    Word totals; /* of each kernel's weights, as int32 */
} Repacking;

/* Part of a run, filled up with zeros. Gives the sum of its weights. */
static int32_t read_chunk(char *restrict chunk, const int8_t *restrict values, Word count, Word size,
                          Word element_size) {
    int32_t total = 0;
    for (Word i = 0; i < count; i++) total += values[i];
    if (element_size == 1)
        memcpy(chunk, values, (size_t)count);
    else
        for (Word i = 0; i < count; i++) store(chunk + 2 * i, INT16, values[i]);
    if (count < size) memset(chunk + count * element_size, 0, (size_t)((size - count) * element_size));
    return total;
}

/* The order is [up to `group` kernels at a time][four bytes at a time][kernel][byte]. */
EXPORT void dlakit_pack_weights(const Repacking *given) {
    const Repacking task = *given;
    const Word words_per_run = task.packed_depth * task.element_size / 4;
    int32_t *totals = (int32_t *)AT(task.totals), chunks[SIDE_BY_SIDE][CHUNK / 2];
    for (Word first = 0; first < task.packed_kernels; first += SIDE_BY_SIDE) {
        const Word start = first - first % task.group, width = MIN(task.group, task.packed_kernels - start);
        int32_t *to = (int32_t *)AT(task.packed) + start * task.runs * words_per_run + (first - start);
        for (Word run = 0; run < task.runs; run++)
            for (Word at = 0; at < task.packed_depth; at += CHUNK) {
                const Word size = MIN(CHUNK, task.packed_depth - at);
                for (Word kernel = first; kernel < first + SIDE_BY_SIDE; kernel++) {
                    Word count = kernel < task.kernels ? MAX(0, MIN(size, task.depth - at)) : 0;
                    Word from = task.values + (kernel * task.runs + run) * task.depth + at;
                    totals[kernel] += read_chunk((char *)chunks[kernel - first], (const int8_t *)AT(from), count, size,
                                                 task.element_size);
                }
                for (Word word = 0; word < size * task.element_size / 4; word++, to += width)
                    for (int i = 0; i < SIDE_BY_SIDE; i++) to[i] = chunks[i][word];
            }
    }
}
