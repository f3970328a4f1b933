/* A store's columns as C sees them: where each column of each block lies. */
#pragma once
#include "arguments.h"

#define COLUMNS "rltask.columns"

/* The rows from `first` on, which lie in a block from its row `offset` on. */
typedef struct { int64_t first, rows, block, offset; } Extent;
typedef struct { int64_t extent, offset, lead; } Place; /* Of the row `lead` before a position. */

typedef struct {
    int64_t n_blocks, n_columns, n_views;
    Extent *extents;
    int64_t *row_bytes;
    int is_writable;
    char **bases;       /* [block][column] */
    /* For every 2 ** shift rows, the block of the first. The rest lie within `reach` blocks of it.
     */
    int64_t shift, reach, n_guides;
    int32_t *guide;
    Py_buffer *views;   /* Keeps every base alive, ... */
    PyObject *parts;    /* ... or else this tuple of handles does. */
} Columns;

static inline const Columns *next_columns(Arguments *a) {
    PyObject *capsule = next_object(a);
    const Columns *columns = capsule ? PyCapsule_GetPointer(capsule, COLUMNS) : NULL;
    a->has_failed = !columns;
    return columns;
}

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

/* Sets each place's block to the last that begins at or before the row in its `offset`, if any
 * does. They are searched for side by side, so that the waits for each comparison overlap. */
static inline void find_blocks(const Columns *c, Place *places, int64_t n) {
    for (Place *p = places; p < places + n; p++) {
        const uint64_t at = ((uint64_t)p->offset - (uint64_t)c->extents[0].first) >> c->shift;
        p->extent = c->guide[at < (uint64_t)c->n_guides ? at : (uint64_t)c->n_guides];
    }
    for (int64_t span = c->reach; span > 1; span -= span / 2) {
        const int64_t half = span / 2;
        for (Place *p = places; p < places + n; p++)
            p->extent += half & -(int64_t)(c->extents[p->extent + half].first <= p->offset);
    }
}

/* Returns the extent that holds a row, or NULL. */
static inline const Extent *extent_of(const Columns *c, int64_t row) {
    Place at = {0, row, 0};
    find_blocks(c, &at, 1);
    const Extent *e = c->extents + at.extent;
    return (uint64_t)row - (uint64_t)e->first < (uint64_t)e->rows ? e : NULL;
}

/* Returns the extent that goes on where another ends, or NULL. One of no rows follows the last. */
static inline const Extent *extent_after(const Extent *e) {
    return e[1].first == e->first + e->rows ? e + 1 : NULL;
}

/* Makes such a place's offset relative to its block, if so many rows are held from there. */
static inline int settle(const Columns *columns, Place *place, int64_t rows) {
    const Extent *extents = columns->extents;
    const int64_t row = place->offset;
    int64_t b = place->extent;
    if (!columns->n_blocks || row < extents[b].first) return -1;
    if ((place->offset -= extents[b].first) >= extents[b].rows) return -1;
    for (int64_t end; (end = extents[b].first + extents[b].rows) < row + rows; b++)
        if (b + 1 == columns->n_blocks || extents[b + 1].first != end) return -1;
    return 0;
}
