/* Casts between contiguous numbers, which say whether they kept the values. */
#pragma once
#include "common.h"

/* A kind is NumPy's number for a bool, an integer or a float of up to 64 bits, or one of these. */
enum { OTHER_KIND = -1, BFLOAT16 = -2 };

/* One number of any kind. */
typedef union { int64_t integer; double real; float narrow; } Number;

int kind_of(PyArray_Descr *dtype);

static inline int is_real(int kind) { return kind > NPY_ULONGLONG || kind == BFLOAT16; }

/* Reads a scalar of Python's or NumPy's, and returns its kind. Any other value gives OTHER_KIND. */
int read_scalar(Number *number, PyObject *value);

/* Casts n aligned numbers, and returns 1 if each keeps its value. If it `rounds`, a float need only
 * stay finite. It also returns 0 for some integers beyond 2 ** 51 that would keep theirs. */
int cast(void *to, int kind, const void *from, int given, int64_t n, int rounds);
