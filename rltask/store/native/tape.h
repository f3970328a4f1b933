/* A tape as C sees it: where each column of each block lies. */
#include "common.h"

#define TAPE "rltask.tape"

typedef struct { int64_t first, rows; } Extent;
typedef struct { int64_t block, offset, lead; } Place; /* Of the row `lead` before a position. */

typedef struct {
    int64_t n_blocks, n_columns, n_views;
    Extent *extents;
    int64_t *row_bytes;
    int is_writable;
    char **bases;       /* [column][block] */
    Py_buffer *views;   /* Keeps every base alive. */
} Tape;

/* Says whether a * b <= limit, for a and b of 0 or more. */
static inline int product_fits(int64_t a, int64_t b, int64_t limit) {
    return limit >= 0 && (b == 0 || a <= limit / b);
}

/* Finds the block of a row, and checks that the tape holds it and the `rows` - 1 after it. */
static inline int find_place(const Tape *tape, int64_t row, int64_t rows, Place *place) {
    const Extent *extents = tape->extents;
    int64_t b = 0;
    for (int64_t span = tape->n_blocks; span > 1; span -= span / 2)
        b += (span / 2) & -(int64_t)(extents[b + span / 2].first <= row);
    *place = (Place){b, row - extents[b].first, 0};
    if (place->offset < 0 || place->offset >= extents[b].rows) return -1;
    for (int64_t end; (end = extents[b].first + extents[b].rows) < row + rows; b++)
        if (b + 1 == tape->n_blocks || extents[b + 1].first != end) return -1;
    return 0;
}
