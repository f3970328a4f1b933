/* Working out the extents that a store's columns gain for a write, and those that they keep. */
#include "columns.h"

typedef struct { int64_t start, stop; } Range;
typedef struct { const Extent *extents; const Range *ranges; int64_t n, n_ranges; } Given;

static Given next_given(Arguments *a) {
    const View extents = READ(a), ranges = READ(a);
    const Given g = {extents.buf, ranges.buf, count_of(&extents, sizeof(Extent)),
                     count_of(&ranges, sizeof(Range))};
    a->has_failed |= g.n < 0 || g.n_ranges < 0;
    for (int64_t r = 0, end = 0; !a->has_failed && r < g.n_ranges; end = g.ranges[r++].stop)
        if (g.ranges[r].start < end || g.ranges[r].stop < g.ranges[r].start ||
            g.ranges[r].stop > MAX_ROW)
            a->has_failed = fail("ranges must be in order, and must not overlap");
    return g;
}

/* An extent's numbers are only compared and copied here, so wrong ones need only not overflow. */
static inline int64_t plus(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
static inline int64_t end_of(const Extent *e) { return plus(e->first, e->rows); }

static PyObject *new_extents(int64_t n, Extent **extents) {
    PyObject *array = PyArray_SimpleNew(2, ((npy_intp[]){(npy_intp)n, 4}), NPY_INT64);
    *extents = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    return array;
}

typedef struct {
    int64_t usual, largest, uncut, is_ahead, first_block;
    int64_t more;                                   /* For each lane that gets room ahead. */
    int64_t n, n_blocks, n_lanes, rows, is_lacking; /* What a pass finds. */
    Extent *out;                                    /* Only the last pass has any. */
    int64_t *sizes;
} Growth;

/* Goes through the old extents and the ranges together, and puts new extents in the gaps. */
static int grow(const Given *g, Growth *w) {
    const Extent *e = g->extents, *const last = e + g->n, *copied = e;
    const Range *const final = g->ranges + g->n_ranges;
    Extent *out = w->out;
    int64_t limit = 0, ahead = 0, more = 0, longest = 1, block = 0, filled = 0;
    w->n = w->n_blocks = w->n_lanes = w->rows = 0;
    for (const Range *r = g->ranges; r < final; r++) {
        if (r->start >= limit) { /* Another lane. */
            int64_t held = 0;
            limit = (r->start / LANE_ROWS + 1) * LANE_ROWS;
            while (e < last && e->first < limit - LANE_ROWS) e++;
            for (; e < last && end_of(e) <= r->start; e++) held = plus(held, e->rows);
            for (const Range *own = r; own < final && own->start < limit; own++)
                held = plus(held, own->stop - own->start);
            ahead = most(w->usual, least(held / 40, w->largest));
            more = most(least(w->more, held), 0);
            longest = most(ahead + more, w->uncut), ahead *= w->is_ahead, block = filled = 0;
            w->n_lanes++;
        }
        const int64_t bound = r + 1 < final ? least(limit, r[1].start) : limit;
        for (int64_t at = r->start; at < least(r->stop + ahead / 2, bound);) {
            while (e < last && end_of(e) <= at) e++;
            if (e < last && e->first <= at) {
                at = end_of(e);
                continue;
            }
            const int64_t wanted = least(most(least(at, r->stop) + ahead + more, r->stop), bound);
            const int64_t end = e < last ? least(e->first, wanted) : wanted;
            w->is_lacking |= at < r->stop;
            while (out && copied < e) *out++ = *copied++;
            for (int64_t rows; at < end; at += rows) {
                if (++w->n > MOST_EXTENTS) return PyErr_NoMemory(), -1;
                w->rows += rows = least(end - at, longest);
                w->n_blocks = most(w->n_blocks, block + 1);
                if (out) *out++ = (Extent){at, rows, w->first_block + block, w->sizes[block]};
                if (out) w->sizes[block] += rows;
                if ((filled += rows) >= longest) filled -= longest, block++;
            }
            if (end == wanted) break;
        }
    }
    while (out && copied < last) *out++ = *copied++;
    return 0;
}

FUNCTION(reserve) {
    Arguments a = {args, n_args, 0};
    const Given g = next_given(&a);
    Growth w = {.first_block = next_integer(&a)};
    w.usual = next_integer(&a), w.largest = next_integer(&a), w.uncut = next_integer(&a);
    w.is_ahead = next_object(&a) == Py_True;
    if (a.has_failed) return NULL;
    if (!is_row(w.first_block) || w.usual < 1 ||
        most(most(w.usual, w.largest), w.uncut) > LANE_ROWS)
        return none_unless_failed(fail("a count is not valid"));
    if (grow(&g, &w) < 0) return NULL;
    if (!w.is_lacking) Py_RETURN_NONE;
    const int64_t planned = w.usual * w.n_lanes;
    const int64_t size = planned - w.rows <= planned / 4 ? planned : w.uncut;
    w.more = w.is_ahead * most(size - w.rows, 0) / w.n;
    if (w.more && grow(&g, &w) < 0) return NULL;
    PyObject *sizes = PyArray_ZEROS(1, (npy_intp[]){(npy_intp)w.n_blocks}, NPY_INT64, 0);
    PyObject *extents = sizes ? new_extents(g.n + w.n, &w.out) : NULL;
    if (!extents) return Py_DecRef(sizes), NULL;
    w.sizes = PyArray_DATA((PyArrayObject *)sizes);
    grow(&g, &w);
    return Py_BuildValue("NN", extents, sizes);
}

/* Counts the extents to keep, and adds up their rows in `blocks`. With `out` it copies them
 * instead, and takes their blocks' new numbers from `blocks`. */
static int64_t sift(const Given *g, int keeps_room, int64_t *blocks, int64_t n_blocks,
                    Extent *out) {
    const Extent *const last = g->extents + g->n;
    const Range *r = g->ranges, *const final = r + g->n_ranges;
    int64_t n = 0, touched_lane = -1;
    for (const Extent *e = g->extents; e < last; e++) {
        while (r < final && r->stop <= e->first) r++;
        const int64_t lane = (int64_t)((uint64_t)e->first / LANE_ROWS);
        const int is_touched = r < final && r->start < end_of(e);
        const int is_kept = is_touched || (keeps_room && lane == touched_lane &&
                                           (e + 1 == last || e[1].first / LANE_ROWS != lane));
        touched_lane = is_touched ? lane : -1;
        if (!is_kept) continue;
        if ((uint64_t)e->block >= (uint64_t)n_blocks || e->rows < 1)
            return fail("an extent is not valid");
        if (out) out[n] = (Extent){e->first, e->rows, blocks[e->block], e->offset};
        else blocks[e->block] = plus(blocks[e->block], e->rows);
        n++;
    }
    return n;
}

FUNCTION(keep) {
    Arguments a = {args, n_args, 0};
    const Given g = next_given(&a);
    const int64_t n_blocks = next_integer(&a);
    const int keeps_room = next_object(&a) == Py_True, is_forced = next_object(&a) == Py_True;
    if (!a.has_failed && (n_blocks < 0 || n_blocks > MOST_EXTENTS))
        a.has_failed = fail("a count is not valid");
    PyObject *used =
        a.has_failed ? NULL : PyArray_ZEROS(1, (npy_intp[]){(npy_intp)n_blocks}, NPY_INT64, 0);
    if (!used) return NULL;
    int64_t *rows = PyArray_DATA((PyArrayObject *)used), n_used = 0;
    const int64_t n = sift(&g, keeps_room, rows, n_blocks, NULL);
    int64_t *numbers = n < 0 ? NULL : PyMem_Malloc((size_t)n_blocks * 8);
    if (!numbers) return Py_DecRef(used), n < 0 ? NULL : PyErr_NoMemory();
    for (int64_t b = 0; b < n_blocks; b++) numbers[b] = n_used, n_used += rows[b] != 0;
    Extent *out = NULL;
    PyObject *kept = is_forced || n_used < n_blocks ? new_extents(n, &out) : Py_NewRef(Py_None);
    if (out) sift(&g, keeps_room, numbers, n_blocks, out);
    PyMem_Free(numbers);
    return kept ? Py_BuildValue("NN", kept, used) : (Py_DecRef(used), NULL);
}
