/* Making a handle on some blocks, and one on the blocks of several handles. */
#include "columns.h"

static void free_columns(Columns *all) {
    for (int64_t i = 0; i < all->n_views; i++) PyBuffer_Release(&all->views[i]);
    Py_XDECREF(all->parts);
    free(all);
}

static void destroy(PyObject *capsule) { free_columns(PyCapsule_GetPointer(capsule, COLUMNS)); }

/* Its arrays follow it in one allocation. The caller has as many objects as each of these says. */
static Columns *new_columns(int64_t blocks, int64_t width, int64_t views) {
    const int64_t guides = blocks > 1 ? least(32 * blocks, 2048) : 1;
    Columns *all =
        calloc(1, sizeof(Columns) + (size_t)(blocks + 1) * sizeof(Extent) + (size_t)width * 8 +
                      (size_t)views * sizeof(Py_buffer) +
                      (size_t)(blocks * width) * sizeof(char *) + (size_t)(guides + 1) * 4);
    if (!all) return (Columns *)PyErr_NoMemory();
    *all = (Columns){.n_blocks = blocks, .n_columns = width, .n_guides = guides, .is_writable = 1};
    all->extents = (Extent *)(all + 1);
    all->row_bytes = (int64_t *)(all->extents + blocks + 1);
    all->views = (Py_buffer *)(all->row_bytes + width);
    all->bases = (char **)(all->views + views);
    all->guide = (int32_t *)(all->bases + blocks * width);
    return all;
}

static void make_guide(Columns *all) {
    const Extent *extents = all->extents;
    const int64_t n = all->n_blocks, rows = n ? extents[n - 1].first - extents[0].first : 0;
    while (rows >> all->shift >= all->n_guides) all->shift++;
    all->reach = 1;
    for (int64_t g = 0, b = 0; g <= all->n_guides; g++) {
        const int64_t before = b;
        while (b + 1 < n && extents[b + 1].first - extents[0].first <= g << all->shift) b++;
        all->guide[g] = (int32_t)b;
        all->reach = most(all->reach, b - before + 1);
    }
    for (int64_t g = 0; n && g <= all->n_guides; g++)
        all->guide[g] = (int32_t)least(all->guide[g], n - all->reach);
}

static int check_extents(const Columns *all) {
    for (int64_t b = 0, end = 0; b < all->n_blocks; b++) {
        const Extent extent = all->extents[b];
        if (extent.first < end || extent.rows < 1 || extent.rows > MAX_ROW - extent.first)
            return fail("blocks must be in order, and must not overlap");
        end = extent.first + extent.rows;
    }
    return 0;
}

static PyObject *finished(Columns *all, int status) {
    PyObject *capsule = NULL;
    if (status == 0) {
        make_guide(all);
        capsule = PyCapsule_New(all, COLUMNS, destroy);
    }
    if (!capsule) free_columns(all);
    return capsule;
}

static int take_columns(Columns *all, PyObject *buffers) {
    for (int64_t b = 0; b < all->n_blocks; b++)
        for (int64_t c = 0; c < all->n_columns; c++) {
            Py_buffer *view = &all->views[all->n_views];
            PyObject *column = PyTuple_GetItem(buffers, (Py_ssize_t)all->n_views);
            if (PyObject_GetBuffer(column, view, PyBUF_SIMPLE) < 0) return -1;
            all->n_views++;
            if (all->row_bytes[c] < 0 ||
                !product_fits(all->extents[b].rows, all->row_bytes[c], view->len))
                return fail("a column is shorter than its block");
            if (view->readonly && view->len) all->is_writable = 0;
            all->bases[b * all->n_columns + c] = view->buf;
        }
    return 0;
}

FUNCTION(attach) {
    Arguments a = {args, n_args, 0};
    const View extents = READ(&a), row_bytes = READ(&a);
    PyObject *buffers = next_of_type(&a, &PyTuple_Type);
    if (a.has_failed) return NULL;
    const int64_t blocks = count_of(&extents, 16), width = count_of(&row_bytes, 8);
    const int64_t total = PyTuple_Size(buffers);
    if (blocks < 0 || width < 0 || !product_fits(blocks, width, total) || blocks * width != total ||
        blocks > INT32_MAX)
        return none_unless_failed(fail("every block needs one buffer per column"));
    Columns *all = new_columns(blocks, width, total);
    if (!all) return NULL;
    for (int64_t b = 0, *given = extents.buf; b < blocks; b++)
        all->extents[b] = (Extent){given[2 * b], given[2 * b + 1], b, 0};
    if (width) memcpy(all->row_bytes, row_bytes.buf, (size_t)row_bytes.len);
    return finished(all, check_extents(all) < 0 ? -1 : take_columns(all, buffers));
}

static int take_parts(Columns *all) {
    for (int64_t b = 0; b < all->n_blocks; b++) {
        const Columns *part = PyCapsule_GetPointer(PyTuple_GetItem(all->parts, b), COLUMNS);
        if (!part) return -1;
        if (part->n_blocks != 1 || part->n_columns != all->n_columns ||
            memcmp(part->row_bytes, all->row_bytes, (size_t)all->n_columns * 8))
            return fail("each handle must be on one block, with the same columns");
        all->extents[b] = part->extents[0];
        all->extents[b].block = b;
        all->is_writable &= part->is_writable;
        for (int64_t c = 0; c < all->n_columns; c++)
            all->bases[b * all->n_columns + c] = part->bases[c];
    }
    return check_extents(all);
}

FUNCTION(join) {
    Arguments a = {args, n_args, 0};
    const View row_bytes = READ(&a);
    PyObject *parts = next_of_type(&a, &PyTuple_Type);
    if (a.has_failed) return NULL;
    const int64_t blocks = PyTuple_Size(parts), width = count_of(&row_bytes, 8);
    if (width < 0 || !product_fits(blocks, most(width, 1), INT32_MAX))
        return none_unless_failed(fail("there are too many blocks"));
    Columns *all = new_columns(blocks, width, 0);
    if (!all) return NULL;
    all->parts = Py_NewRef(parts);
    if (width) memcpy(all->row_bytes, row_bytes.buf, (size_t)row_bytes.len);
    return finished(all, take_parts(all));
}
