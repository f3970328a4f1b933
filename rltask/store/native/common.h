/* What the C files share. layout.py has the same numbers, and the twin says what each function
 * computes: the two must give the same bytes. No argument is trusted: every index is checked
 * against the buffer that it reaches into.
 */
#pragma once
#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <float.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__GNUC__)
/* Into the second-level cache, which has room for more misses in flight than the first. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#else
#define PREFETCH(address) ((void)0)
#endif

/* Far from overflow even when three such numbers are added. */
#define MAX_ROW (INT64_C(1) << 61)
#define LANE_ROWS (INT64_C(1) << 40)

enum { TERMINATED = 1, TRUNCATED = 2, ENDING = 3, NO_DIST_INPUTS = 4, LAZY = 8 };
enum { LIVE = 16, HEADLESS = 32, GONE = 64 };
enum { MAX_FRAMES = 256 };

typedef struct { int64_t row, steps, epoch, flags, id, episode, start, floor, fresh, next; } Entry;
typedef struct { int64_t row, count, steps, ending, number, left, entry; } Position;

static inline int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

/* Returns how many records of this size a buffer of 8-byte numbers holds, or -1. */
static inline int64_t count_of(const Py_buffer *buffer, size_t size) {
    if ((size_t)buffer->len % size || (buffer->len && (uintptr_t)buffer->buf % 8))
        return fail("an array has the wrong size or alignment");
    return (int64_t)((size_t)buffer->len / size);
}

static inline int is_row(int64_t value) { return value >= 0 && value <= MAX_ROW; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int is_valid(const Entry *e) {
    return is_row(e->row) && is_row(e->steps) && is_row(e->start) && is_row(e->floor);
}

/* Returns a + b * c, rounded twice as NumPy does. A fused instruction would round once. */
static inline double add_product(double a, double b, double c) {
    volatile double product = b * c;
    return a + product;
}

PyObject *rltask_attach(PyObject *self, PyObject *args);
PyObject *rltask_gather(PyObject *self, PyObject *args);
PyObject *rltask_write(PyObject *self, PyObject *args);
PyObject *rltask_evict(PyObject *self, PyObject *args);
PyObject *rltask_weigh(PyObject *self, PyObject *args);
PyObject *rltask_place(PyObject *self, PyObject *args);
PyObject *rltask_assign(PyObject *self, PyObject *args);
PyObject *rltask_descend(PyObject *self, PyObject *args);
PyObject *rltask_discount(PyObject *self, PyObject *args);
