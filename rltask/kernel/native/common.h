/* What the C files share. layout.py has the same numbers, and the fallback says what each function
 * computes: the two must give the same bytes. No argument is trusted: every index is checked
 * against the buffer that it reaches into.
 */
#pragma once
#define PY_SSIZE_T_CLEAN
#ifndef Py_GIL_DISABLED /* From setup.py. Free-threaded Python has no stable ABI. */
#define Py_LIMITED_API 0x030B0000
#endif
#include <Python.h>
#include <stdio.h> /* For NumPy's headers. */

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL rltask_numpy
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <float.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__GNUC__)
/* Only as far as the second-level cache, which can wait for several times as many lines at once. */
#define PREFETCH(address) __builtin_prefetch(address, 0, 2)
#define ALWAYS_INLINE inline __attribute__((always_inline))
#else
#define PREFETCH(address) ((void)0)
#define ALWAYS_INLINE inline
#endif

/* A few loops are compiled again for AVX2, and chosen as they run. Both give the same bits. */
#if defined(__x86_64__) && defined(__GNUC__)
#define WITH_AVX2 __attribute__((target("avx2")))
#define BEST(plain, avx2) (__builtin_cpu_supports("avx2") ? avx2 : plain)
#else
#define BEST(plain, avx2) plain
#endif

/* Far from overflow even when three such numbers are added. */
#define MAX_ROW (INT64_C(1) << 61)
#define LANE_ROWS (INT64_C(1) << 40)

enum { TERMINATED = 1, TRUNCATED = 2, ENDING = 3, LAZY = 8 };
enum { LIVE = 16, HEADLESS = 32, GONE = 64 };
enum { MAX_FRAMES = 256 };

typedef struct { int64_t row, steps, epoch, flags, id, episode, start, floor, fresh, next; } Entry;
typedef struct { int64_t row, count, steps, ending, number, left, entry, shift; } Position;
typedef struct { int64_t id, row, count, seq; } Run;
typedef struct { int64_t first, count, since; } Span;
typedef struct { void *buf; Py_ssize_t len; } View;

static inline int fail(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return -1;
}

/* Why a step that may run without the GIL has failed, or null. */
typedef const char *Fault;
static inline int raised(Fault fault) { return fault ? fail(fault) : 0; }

/* Returns how many records of this size a buffer of 8-byte numbers holds, or -1. */
static inline int64_t count_of(const View *buffer, size_t size) {
    if ((size_t)buffer->len % size || (buffer->len && (uintptr_t)buffer->buf % 8))
        return fail("an array has the wrong size or alignment");
    return (int64_t)((size_t)buffer->len / size);
}

static inline int is_row(int64_t value) { return value >= 0 && value <= MAX_ROW; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

static inline int is_valid(const Entry *e) {
    return (uint64_t)(e->row | e->steps | e->start | e->floor) < MAX_ROW;
}

/* A memcpy for one row, which is mostly shorter than the call to one. */
static inline void copy_small(char *to, const char *from, size_t size) {
    if (size >= 16 && size <= 128) {
        for (size_t at = 0; at + 16 < size; at += 16) memcpy(to + at, from + at, 16);
        memcpy(to + size - 16, from + size - 16, 16);
    } else if (size == 4) {
        memcpy(to, from, 4);
    } else if (size == 8) {
        memcpy(to, from, 8);
    } else {
        memcpy(to, from, size);
    }
}

/* Returns a + b * c, rounded twice as NumPy does. A fused instruction would round once. */
static inline double add_product(double a, double b, double c) {
#if defined(__x86_64__) && !defined(__FMA__)
    return a + b * c;
#else
    volatile double product = b * c;
    return a + product;
#endif
}

/* The one discounted sum. `gap` points to 1 less the step's own discount, or is null. */
static inline double factor_of(double gamma, const char *gap) {
    double value;
    if (!gap) return gamma;
    memcpy(&value, gap, 8);
    return gamma * (1 - value);
}

static inline double discounted(const char *reward, double gamma, const char *gap, double later) {
    float value;
    memcpy(&value, reward, 4);
    return add_product(value, factor_of(gamma, gap), later);
}

#define EACH_FUNCTION(F)                                                                       \
    F(append) F(are_plain) F(attach) F(choose) F(discount) F(draw) F(enrol) F(evict) F(gaps)   \
    F(gather) F(highest) F(interleave) F(keep) F(odds) F(pack) F(place) F(plan) F(prioritize)  \
    F(refresh) F(reserve) F(reweigh) F(runs) F(transfer) F(weigh) F(write)
#define FUNCTION(name) \
    PyObject *rltask_##name(PyObject *Py_UNUSED(self), PyObject *const *args, Py_ssize_t n_args)
#define DECLARED(name) FUNCTION(name);
EACH_FUNCTION(DECLARED)
