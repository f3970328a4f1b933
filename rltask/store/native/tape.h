/* A tape as C sees it: where each column of each block lies. */
#include "common.h"

#define TAPE "rltask.tape"

typedef struct { int64_t first, rows; } Extent;

typedef struct {
    int64_t n_blocks, n_columns, n_views;
    Extent *extents;
    int64_t *row_bytes;
    const char **bases; /* [column][block] */
    Py_buffer *views;   /* Keeps every base alive. */
} Tape;

/* Says whether a * b <= limit, for a and b of 0 or more. */
static inline int product_fits(int64_t a, int64_t b, int64_t limit) {
    return limit >= 0 && (b == 0 || a <= limit / b);
}
