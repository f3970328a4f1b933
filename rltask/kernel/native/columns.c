/* Making a handle on some blocks and their extents, and copying the rows of many extents. */
#include "columns.h"

enum { MOST_LANES = 1 << 16, FEWEST_CELLS = 2048 };

/* Fresh pages for a large handle would stall the write that brings a block. So each takes the same
 * size, most of which it never touches, and leaves its memory to a later one, under the GIL. */
enum { LARGE_FROM = 128 << 10, LARGE = 4 << 20 };
static Columns *spares[2]; /* A store has two handles while it gains a block. */
static int n_spares;

static inline int is_large(size_t size) { return size >= LARGE_FROM && size <= LARGE; }

static Columns *allocate_columns(size_t size) {
    return !is_large(size) ? malloc(size) : n_spares ? spares[--n_spares] : malloc(LARGE);
}

static inline int64_t density_of(int64_t n) { return most(3, FEWEST_CELLS / most(n, 1)); }

static size_t size_of(int64_t n, int64_t lanes, int64_t width, int64_t blocks) {
    return sizeof(Columns) + (size_t)(n + 3) * sizeof(Extent) +
           (size_t)(lanes + 1) * sizeof(Directory) + (size_t)(width + blocks) * 8 +
           (size_t)(width * blocks) * sizeof(char *) + (size_t)(density_of(n) * n + 2) * 4;
}

static void free_columns(Columns *all) {
    Py_XDECREF(all->arrays);
    const size_t size = size_of(all->n_extents, all->n_lanes, all->n_columns, all->n_blocks);
    if (is_large(size) && n_spares < 2) spares[n_spares++] = all;
    else free(all);
}

static void destroy(PyObject *capsule) { free_columns(PyCapsule_GetPointer(capsule, COLUMNS)); }

/* Returns a contiguous array's bytes, or a length of -1. Those of objects count as none. */
static View bytes_of(PyObject *object, int *is_writable) {
    View view = {NULL, -1};
    if (!object || !PyArray_CheckExact(object) || !PyArray_IS_C_CONTIGUOUS((PyArrayObject *)object))
        return fail("a column is not a contiguous array"), view;
    view_of(object, 0, &view);
    if (PyDataType_REFCHK(PyArray_DESCR((PyArrayObject *)object))) view.len = 0;
    if (view.len && !PyArray_ISWRITEABLE((PyArrayObject *)object)) *is_writable = 0;
    return view;
}

/* Notes where each column begins, and how many rows each block has room for. */
static int take_arrays(Columns *all, int64_t *sizes) {
    for (int64_t b = 0, at = 0; b < all->n_blocks; b++) {
        sizes[b] = MAX_ROW;
        for (int64_t c = 0; c < all->n_columns; c++, at++) {
            const View view =
                bytes_of(PyTuple_GetItem(all->arrays, (Py_ssize_t)at), &all->is_writable);
            if (view.len < 0 || all->row_bytes[c] < 0) return fail("a column is not valid");
            if (all->row_bytes[c]) sizes[b] = least(sizes[b], view.len / all->row_bytes[c]);
            all->bases[at] = view.buf;
        }
    }
    return 0;
}

static int take_extents(Columns *all, const Extent *given, const int64_t *sizes) {
    for (int64_t i = 0, end = 0; i < all->n_extents; i++) {
        const Extent e = all->extents[i] = given[i];
        if (e.first < end || e.rows < 1 || e.rows > MAX_ROW - e.first)
            return fail("extents must be in order, and must not overlap");
        if ((uint64_t)e.block >= (uint64_t)all->n_blocks || e.offset < 0 ||
            e.offset > sizes[e.block] - e.rows)
            return fail("an extent lies outside its block");
        end = e.first + e.rows;
    }
    all->extents[all->n_extents] = all->extents[all->n_extents + 1] = (Extent){INT64_MAX, 0, 0, 0};
    return 0;
}

/* Gives each lane up to `density` cells for each of its extents. */
static void make_directories(Columns *all, int64_t density) {
    const Extent *extents = all->extents;
    int32_t *cells = all->cells;
    int64_t lo = 0, used = 1;
    cells[0] = 0; /* The one cell of every lane that has no extent. */
    for (int64_t lane = 0, hi = 0; lane <= all->n_lanes; lane++, lo = hi) {
        while (lane < all->n_lanes && extents[hi].first < (lane + 1) * LANE_ROWS) hi++;
        all->lanes[lane] = (Directory){0, 0, 0, 0};
        if (hi == lo) continue;
        const int64_t first = extents[lo].first;
        const int64_t span = extents[hi - 1].first + extents[hi - 1].rows - 1 - first;
        int shift = 0;
        while (span >> shift >= density * (hi - lo)) shift++;
        const int64_t n = (span >> shift) + 1, round_up = (INT64_C(1) << shift) - 1;
        int32_t *own = cells + used;
        memset(own, 0, (size_t)(n + 1) * 4);
        for (int64_t i = lo; i < hi; i++)
            own[(extents[i].first - first + round_up) >> shift] = (int32_t)i;
        for (int32_t i = 0, last = 0; i < n; i++) own[i] = last = own[i] > last ? own[i] : last;
        all->lanes[lane] = (Directory){first, (uint32_t)used, (uint32_t)n - 1, shift};
        used += n;
    }
}

FUNCTION(attach) {
    Arguments a = {args, n_args, 0};
    const View extents = READ(&a), row_bytes = READ(&a);
    PyObject *arrays = next_of_type(&a, &PyTuple_Type);
    if (a.has_failed) return NULL;
    const int64_t n = count_of(&extents, sizeof(Extent)), width = count_of(&row_bytes, 8);
    const int64_t total = PyTuple_Size(arrays), blocks = width > 0 ? total / width : 0;
    if (n < 0 || n > MOST_EXTENTS || width < 0 || blocks * width != total)
        return none_unless_failed(fail("every block needs one array for each column"));
    const Extent *given = extents.buf;
    const int64_t lanes = n ? least(most(given[n - 1].first, 0) / LANE_ROWS + 1, MOST_LANES) : 0;
    /* Its arrays follow it in one allocation. No extent lies across two cache lines. */
    Columns *all = allocate_columns(size_of(n, lanes, width, blocks));
    if (!all) return PyErr_NoMemory();
    *all = (Columns){.n_blocks = blocks, .n_columns = width, .n_extents = n, .n_lanes = lanes,
                     .is_writable = 1, .arrays = Py_NewRef(arrays)};
    all->extents = (Extent *)((char *)(all + 1) + -(uintptr_t)(all + 1) % sizeof(Extent));
    all->lanes = (Directory *)(all->extents + n + 2);
    all->row_bytes = (int64_t *)(all->lanes + lanes + 1);
    int64_t *sizes = all->row_bytes + width;
    all->bases = (char **)(sizes + blocks);
    all->cells = (int32_t *)(all->bases + total);
    if (width) memcpy(all->row_bytes, row_bytes.buf, (size_t)row_bytes.len);
    PyObject *capsule = NULL;
    if (take_arrays(all, sizes) == 0 && take_extents(all, given, sizes) == 0) {
        make_directories(all, density_of(n));
        capsule = PyCapsule_New(all, COLUMNS, destroy);
    }
    if (!capsule) free_columns(all);
    return capsule;
}

const Extent *search_extents(const Columns *c, const Extent *guess, int64_t row) {
    const Extent *e = guess->first <= row ? guess : c->extents, *end = c->extents + c->n_extents;
    int64_t n = 4;
    while (n < end - e && e[n].first <= row) n *= 2;
    for (n = least(n, end - e); n > 1; n -= n / 2) e += e[n / 2].first <= row ? n / 2 : 0;
    return has_row(e, row) ? e : NULL;
}

FUNCTION(transfer) {
    Arguments a = {args, n_args, 0};
    PyObject *arrays = next_of_type(&a, &PyList_Type);
    const View extents = READ(&a);
    PyObject *values = next_object(&a);
    const int is_stored = next_object(&a) == Py_True;
    int is_writable[2] = {1, 1}; /* The values, and the blocks. */
    const View flat = a.has_failed ? (View){NULL, -1} : bytes_of(values, is_writable);
    const int64_t n = flat.len < 0 ? -1 : count_of(&extents, sizeof(Extent));
    if (n < 0 || !flat.len) return none_unless_failed(n < 0 ? -1 : 0);
    int64_t left =
        PyArray_NDIM((PyArrayObject *)values) ? PyArray_DIM((PyArrayObject *)values, 0) : 1;
    const int64_t size = flat.len / left;
    char *at = flat.buf;
    for (int64_t i = 0; i < n; i++) {
        const Extent e = ((const Extent *)extents.buf)[i];
        if (e.rows < 0 || e.rows > left || e.block >= PyList_Size(arrays))
            return none_unless_failed(fail("an extent is not valid"));
        if (e.block >= 0) {
            const View held =
                bytes_of(PyList_GetItem(arrays, (Py_ssize_t)e.block), is_writable + 1);
            if (held.len < 0 || !is_writable[is_stored] || e.offset < 0 ||
                e.offset > held.len / size - e.rows)
                return none_unless_failed(fail("an extent lies outside its block"));
            char *rows = (char *)held.buf + e.offset * size;
            memmove(is_stored ? rows : at, is_stored ? at : rows, (size_t)(e.rows * size));
        }
        at += e.rows * size;
        left -= e.rows;
    }
    Py_RETURN_NONE;
}
