/* A cast goes through int64 or double, a chunk at a time, in loops that a compiler can vectorize. */
#include "casts.h"

#include <math.h>

enum { CHUNK = 256 };

#define EACH_INTEGER(F)                                                                \
    F(BYTE, npy_byte, SCHAR_MIN, SCHAR_MAX) F(UBYTE, npy_ubyte, 0, UCHAR_MAX)          \
    F(SHORT, short, SHRT_MIN, SHRT_MAX) F(USHORT, npy_ushort, 0, USHRT_MAX)            \
    F(INT, int, INT_MIN, INT_MAX) F(UINT, npy_uint, 0, UINT_MAX)                       \
    F(LONG, long, LONG_MIN, LONG_MAX) F(ULONG, npy_ulong, 0, ULONG_MAX & INT64_MAX)    \
    F(LONGLONG, long long, LLONG_MIN, LLONG_MAX) F(ULONGLONG, npy_ulonglong, 0, INT64_MAX)
#define EACH(...) for (int64_t i = 0; i < n; i++) { __VA_ARGS__; }
#define AS(T, numbers) ((T *)(numbers))[i]

typedef union { double real; uint64_t bits; } Double;
typedef union { float real; uint32_t bits; } Float;

static inline double of_bfloat16(uint32_t bits) { return (Float){.bits = bits << 16}.real; }

/* By way of a float that is exact, but for one bit that stands for all the lower ones. */
static inline uint16_t to_bfloat16(double value) {
    const uint64_t wide = (Double){value}.bits, low = (UINT64_C(1) << 42) - 1;
    const uint32_t bits = (Float){(float)(Double){.bits = (wide | ((wide & low) + low)) & ~low}.real}.bits;
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16 & 0x8000) | 0x7fc0 : rounded);
}

static inline double of_half(uint64_t bits) {
    const uint64_t size = bits & 0x7fff, bias = size < 0x7c00 ? 1008 : 2016;
    const uint64_t wide = size < 0x400 ? (Double){(int)size * 0x1p-24}.bits : (size << 42) + (bias << 52);
    return (Double){.bits = wide | (bits & 0x8000) << 48}.real;
}

static inline uint16_t to_half(double value) {
    const double size = fabs(value);
    const uint64_t bits = (Double){size}.bits, sign = (Double){value}.bits >> 48 & 0x8000;
    if (size < 0x1p-14) return (uint16_t)(sign | ((Double){size + 0x1p28}.bits & 0x7ff));
    if (!(size < 65520)) return (uint16_t)(sign | 0x7c00 | (size == size ? 0 : 0x200 | (bits >> 42 & 0x3ff)));
    return (uint16_t)(sign | (((bits + (UINT64_C(1) << 41) - 1 + (bits >> 42 & 1)) >> 42) - (1008 << 10)));
}

static inline int size_of(int kind) {
#define SIZE(NAME, T, lowest, highest) case NPY_##NAME: return sizeof(T);
    switch (kind) { EACH_INTEGER(SIZE) }
    return kind == NPY_BOOL ? 1 : kind == NPY_FLOAT ? 4 : kind == NPY_DOUBLE ? 8 : 2;
}

static int load_integers(int64_t *restrict to, const void *from, int kind, int64_t n) {
    int64_t signs = 0;
#define LOAD_INTEGERS(NAME, T, lowest, highest) \
    case NPY_##NAME: EACH(signs |= to[i] = (int64_t)AS(const T, from)) return lowest || signs >= 0;
    switch (kind) { EACH_INTEGER(LOAD_INTEGERS) }
    EACH(to[i] = AS(const npy_bool, from) != 0)
    return 1;
}

static int load_reals(double *restrict to, const void *from, int kind, int64_t n) {
    uint64_t excess = 0;
#define LOAD_REALS(NAME, T, lowest, highest)                                                    \
    case NPY_##NAME:                                                                            \
        EACH(to[i] = (double)AS(const T, from);                                                 \
             if (sizeof(T) > 4) excess |= (uint64_t)AS(const T, from) + (lowest ? UINT64_C(1) << 53 : 0)) \
        return !(excess >> (lowest ? 54 : 53));
    switch (kind) {
        EACH_INTEGER(LOAD_REALS)
    case NPY_BOOL: EACH(to[i] = AS(const npy_bool, from) != 0) break;
    case NPY_FLOAT: EACH(to[i] = AS(const float, from)) break;
    case NPY_HALF: EACH(to[i] = of_half(AS(const uint16_t, from))) break;
    default: EACH(to[i] = of_bfloat16(AS(const uint16_t, from)))
    }
    return 1;
}

static int truncate_reals(int64_t *restrict to, const double *from, int64_t n) {
    EACH(if (!(fabs(from[i]) < 0x1p63) || (double)(to[i] = (int64_t)from[i]) != from[i]) return 0)
    return 1;
}

static int put_integers(void *restrict to, int kind, const int64_t *from, int64_t n) {
    uint64_t offsets = 0; /* From the lowest. Each range has a power of two of numbers. */
#define PUT_INTEGERS(NAME, T, lowest, highest)                                         \
    case NPY_##NAME:                                                                   \
        EACH(AS(T, to) = (T)from[i]; offsets |= (uint64_t)from[i] - (uint64_t)(lowest)) \
        return offsets <= (uint64_t)(highest) - (uint64_t)(lowest);
    switch (kind) { EACH_INTEGER(PUT_INTEGERS) default: PUT_INTEGERS(BOOL, npy_bool, 0, 1) }
}

static int put_reals(void *restrict to, int kind, const double *from, int64_t n, int rounds) {
    /* A quick pass finds whether any is changed, NaN or large, and only then does a second judge. */
    uint64_t doubts = 0;
#define PUT_REALS(T, narrowed, widened, exponent)                                              \
    EACH(AS(T, to) = narrowed(from[i]))                                                        \
    if (rounds) EACH(doubts |= ((Double){fabs(from[i])}.bits + ((UINT64_C(1025) - exponent) << 52)) >> 63) \
    else EACH(doubts |= (Double){widened(AS(T, to))}.bits ^ (Double){from[i]}.bits)            \
    if (doubts) EACH(                                                                          \
        const double kept = widened(AS(T, to));                                                \
        if (kept != from[i] && kept == kept && (!rounds || isinf(kept))) return 0)             \
    return 1
    switch (kind) {
    case NPY_FLOAT: PUT_REALS(float, (float), (double), 127);
    case NPY_HALF: PUT_REALS(uint16_t, to_half, of_half, 15);
    case BFLOAT16: PUT_REALS(uint16_t, to_bfloat16, of_bfloat16, 127);
    default: EACH(AS(double, to) = from[i]) return 1;
    }
}

static int cast_chunk(void *to, int kind, const void *from, int given, int64_t n, int rounds) {
    double reals[CHUNK];
    int64_t integers[CHUNK];
    if (given != NPY_DOUBLE && (is_real(kind) || is_real(given))) {
        if (!load_reals(reals, from, given, n)) return 0;
        from = reals;
    }
    if (is_real(kind)) return put_reals(to, kind, from, n, rounds && is_real(given));
    if (given == NPY_INT64) return put_integers(to, kind, from, n);
    return (is_real(given) ? truncate_reals(integers, from, n) : load_integers(integers, from, given, n)) &&
           put_integers(to, kind, integers, n);
}

int cast(void *to, int kind, const void *from, int given, int64_t n, int rounds) {
    const int64_t size = size_of(kind), given_size = size_of(given);
    if (kind == given) return copy_small(to, from, (size_t)(n * size)), 1;
    for (int64_t at = 0; at < n; at += CHUNK)
        if (!cast_chunk((char *)to + at * size, kind, (const char *)from + at * given_size, given,
                        least(n - at, CHUNK), rounds))
            return 0;
    return 1;
}

int kind_of(PyArray_Descr *dtype) {
    static int bfloat16 = -1; /* NumPy numbers it when ml_dtypes is imported. */
    const int type = dtype->type_num;
    if (type < NPY_USERDEF) return (type >= 0 && type <= NPY_DOUBLE) || type == NPY_HALF ? type : OTHER_KIND;
    if (bfloat16 < 0) {
        PyObject *name = PyType_GetName(dtype->typeobj);
        if (!name) PyErr_Clear();
        else if (!PyUnicode_CompareWithASCIIString(name, "bfloat16")) bfloat16 = type;
        Py_XDECREF(name);
    }
    return type == bfloat16 ? BFLOAT16 : OTHER_KIND;
}

int read_scalar(Number *number, PyObject *value) {
    if (PyFloat_CheckExact(value)) return number->real = PyFloat_AsDouble(value), NPY_DOUBLE;
    if (PyLong_CheckExact(value) || PyBool_Check(value)) {
        int overflow;
        number->integer = PyLong_AsLongLongAndOverflow(value, &overflow);
        if (!overflow) return NPY_INT64;
        number->integer = (int64_t)PyLong_AsUnsignedLongLong(value);
        return PyErr_Occurred() ? PyErr_Clear(), OTHER_KIND : NPY_UINT64;
    }
    if (PyArray_CheckExact(value) || !PyArray_IsScalar(value, Generic)) return OTHER_KIND;
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    if (!dtype) return PyErr_Clear(), OTHER_KIND;
    const int kind = kind_of(dtype);
    Py_DECREF(dtype);
    if (kind < 0) return OTHER_KIND; /* For bfloat16 too, of which NumPy would give an address. */
    PyArray_ScalarAsCtype(value, number);
    return kind;
}
