/* AMX's instructions in plain C, after Intel's manual. Where the processor would fault, or where the kernel would
 * depend on something that it did not set, this aborts. With TILE_MODEL_FAULT set, one product is wrong. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MODEL_TILES 8

static _Thread_local struct {
    TileConfig config; /* its palette is 0 until the thread has configured its own tiles */
    uint8_t bytes[MODEL_TILES][TILE_ROWS][TILE_BYTES], loaded[MODEL_TILES];
    int faulty;
} model;

static void require(int holds, const char *rule) {
    if (holds) return;
    fprintf(stderr, "tile fault: %s\n", rule);
    abort();
}

static void tile_configure(const TileConfig *config) {
    require(sizeof *config == 64, "a configuration has 64 bytes");
    require(!model.config.palette, "the last configuration was not released");
    require(config->palette == 1 && !config->start_row, "palette 1, from row 0");
    for (int i = 0; i < 14; i++) require(!config->reserved[i], "reserved bytes are zero");
    for (int tile = 0; tile < 16; tile++) {
        int rows = config->rows[tile], bytes = config->row_bytes[tile];
        require(rows <= (tile < MODEL_TILES ? 16 : 0) && bytes <= 64 && !rows == !bytes, "a tile's shape");
    }
    memset(&model, 0, sizeof model);
    model.config = *config;
    model.faulty = getenv("TILE_MODEL_FAULT") != NULL;
}

static void tile_release(void) { memset(&model, 0, sizeof model); }

static int rows_of(int tile, int reading) {
    require(model.config.palette && tile < MODEL_TILES && model.config.rows[tile], "the tile is not configured");
    require(model.config.row_bytes[tile] % 4 == 0, "a row is whole words");
    require(!reading || model.loaded[tile], "the tile was never loaded");
    return model.config.rows[tile];
}

static void tile_load(int tile, const void *place, int64_t stride) {
    for (int row = 0, rows = rows_of(tile, 0); row < rows; row++)
        memcpy(model.bytes[tile][row], (const char *)place + row * stride, model.config.row_bytes[tile]);
    model.loaded[tile] = 1;
}

#define tile_stream tile_load

static void tile_store(int tile, void *place, int64_t stride) {
    for (int row = 0, rows = rows_of(tile, 1); row < rows; row++)
        memcpy((char *)place + row * stride, model.bytes[tile][row], model.config.row_bytes[tile]);
}

__attribute__((no_sanitize("address", "undefined"))) static void tile_multiply(int sums, int data, int weights) {
    const int rows = rows_of(sums, 1), columns = model.config.row_bytes[sums] / 4, depth = model.config.row_bytes[data];
    require(sums != data && sums != weights && data != weights, "the three tiles differ");
    require(rows_of(data, 1) == rows && 4 * rows_of(weights, 1) == depth, "the rows match");
    require(model.config.row_bytes[weights] == 4 * columns, "the columns match");
    for (int row = 0; row < rows; row++) {
        uint32_t totals[TILE_BYTES / 4];
        memcpy(totals, model.bytes[sums][row], sizeof totals);
        for (int i = 0; i < depth; i++)
            for (int column = 0; column < columns; column++)
                totals[column] += model.bytes[data][row][i] * (int8_t)model.bytes[weights][i / 4][4 * column + i % 4];
        if (model.faulty && sums == 3 && row == 5) totals[9] += 1 << 12;
        memcpy(model.bytes[sums][row], totals, sizeof totals);
    }
}
