/* A store's columns as C sees them: where each column of each block lies. */
#pragma once
#include "arguments.h"

#define COLUMNS "rltask.columns"
#define MOST_EXTENTS (INT32_MAX / 8)

/* The rows from `first` on, which lie in a block from its row `offset` on. */
typedef struct { int64_t first, rows, block, offset; } Extent;
typedef struct { int64_t extent, offset; } Place; /* A row, within an extent. */

/* A lane's cells: the one for a row is start + min((row - first) >> shift, last). */
typedef struct { int64_t first; uint32_t start, last; int64_t shift; } Directory;

typedef struct {
    int64_t n_blocks, n_columns, n_extents, n_lanes;
    Extent *extents; /* Two of no rows follow the last. */
    int64_t *row_bytes;
    int is_writable;
    char **bases;     /* [block][column] */
    Directory *lanes; /* One more stands for all further lanes. */
    int32_t *cells;   /* The extent of each cell's first row. Few cells reach a third extent. */
    PyObject *arrays; /* Keeps every base alive. */
} Columns;

static inline const Columns *next_columns(Arguments *a) { return next_handle(a, COLUMNS); }

/* Returns where each column of an extent's block begins. */
static inline char *const *bases_of(const Columns *c, const Extent *e) {
    return c->bases + e->block * c->n_columns;
}

static inline char *address_of(const Columns *c, int64_t column, Place at) {
    const Extent *e = c->extents + at.extent;
    return bases_of(c, e)[column] + (size_t)(e->offset + at.offset) * (size_t)c->row_bytes[column];
}

/* Says whether a * b <= limit, for a and b of 0 or more. */
static inline int product_fits(int64_t a, int64_t b, int64_t limit) {
    return limit >= 0 && (b == 0 || a <= limit / b);
}

static inline int has_row(const Extent *e, int64_t row) {
    return (uint64_t)row - (uint64_t)e->first < (uint64_t)e->rows;
}

/* Returns the extent that holds a row, or NULL. It is quick if that lies soon after the guess. */
const Extent *search_extents(const Columns *c, const Extent *guess, int64_t row);

/* Returns the extent that holds a row, or mostly the one before, without reading either. */
static inline const Extent *guess_extent(const Columns *c, int64_t row) {
    const Directory *lane = c->lanes + least((int64_t)((uint64_t)row / LANE_ROWS), c->n_lanes);
    const uint64_t cell = ((uint64_t)row - (uint64_t)lane->first) >> lane->shift;
    return c->extents + c->cells[lane->start + (cell < lane->last ? cell : lane->last)];
}

static inline const Extent *extent_from(const Columns *c, const Extent *guess, int64_t row) {
    const Extent *e = guess + (guess[1].first <= row);
    return has_row(e, row) ? e : search_extents(c, guess, row);
}

/* Returns the extent that holds a row, or NULL. */
static inline const Extent *extent_of(const Columns *c, int64_t row) {
    return extent_from(c, guess_extent(c, row), row);
}

/* Returns the extent that goes on where another ends, or NULL. */
static inline const Extent *extent_after(const Extent *e) {
    return e[1].first == e->first + e->rows ? e + 1 : NULL;
}
