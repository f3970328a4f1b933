/* A cast goes through int64 or double, a chunk at a time, in loops that vectorize. */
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

static inline uint64_t bits_of(double real) { return (Double){real}.bits; }
static inline double real_of(uint64_t bits) { return (Double){.bits = bits}.real; }

/* Adding it to a whole number of up to 2 ** 51 puts that in the lowest bits of the sum. */
#define SHIFT 0x1.8p52
#define HALF_RANGE (UINT64_C(1) << 51)

static inline double of_bfloat16(uint32_t bits) { return (Float){.bits = bits << 16}.real; }

/* By way of a float that is exact, but for one bit that stands for all the lower ones. */
static inline uint16_t to_bfloat16(double value) {
    const uint64_t wide = bits_of(value), low = (UINT64_C(1) << 42) - 1;
    const uint32_t bits = (Float){(float)real_of((wide | ((wide & low) + low)) & ~low)}.bits;
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? (bits >> 16 & 0x8000) | 0x7fc0 : rounded);
}

/* The next two choose by masks, since a branch would keep their loops from being vectorized. */
static inline uint64_t if_below(uint64_t a, uint64_t b, uint64_t then, uint64_t otherwise) {
    return otherwise ^ ((then ^ otherwise) & -((a - b) >> 63));
}

static inline double of_half(uint64_t bits) {
    const uint64_t size = bits & 0x7fff, normal = (size << 42) + (UINT64_C(1008) << 52);
    const uint64_t small = bits_of(real_of(bits_of(0x1p28) | size) - 0x1p28);
    const uint64_t large = if_below(size, 0x7c00, normal, normal | bits_of(INFINITY));
    return real_of(if_below(size, 0x400, small, large) | (bits & 0x8000) << 48);
}

static inline uint16_t to_half(double value) {
    const uint64_t size = bits_of(fabs(value)), small = bits_of(fabs(value) + 0x1p28) & 0x7ff;
    const uint64_t normal =
        ((size + (UINT64_C(1) << 41) - 1 + (size >> 42 & 1)) >> 42) - (1008 << 10);
    const uint64_t beyond =
        if_below(bits_of(INFINITY), size, 0x7e00 | (size >> 42 & 0x3ff), 0x7c00);
    const uint64_t large = if_below(size, bits_of(65520), normal, beyond);
    return (uint16_t)(if_below(size, bits_of(0x1p-14), small, large) |
                      (bits_of(value) >> 48 & 0x8000));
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
#define LOAD_REALS(NAME, T, lowest, highest)                                         \
    case NPY_##NAME:                                                                 \
        if (sizeof(T) <= 4) EACH(to[i] = (double)AS(const T, from))                  \
        else EACH(to[i] = real_of(bits_of(SHIFT) + (uint64_t)AS(const T, from)) - SHIFT; \
                  excess |= (uint64_t)AS(const T, from) + (lowest ? HALF_RANGE : 0)) \
        return excess < (lowest ? 2 : 1) * HALF_RANGE;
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
    uint64_t changes = 0;
    EACH(const double sum = from[i] + SHIFT;
         to[i] = (int64_t)(bits_of(sum) - bits_of(SHIFT));
         changes |= (bits_of(sum - SHIFT) ^ bits_of(from[i])) << 1; /* Zero may lose its sign. */
         changes |= (bits_of(sum) ^ bits_of(SHIFT)) >> 52)
    return !changes;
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
    /* A quick pass finds whether any is changed or large. Only then does a second judge them. */
    uint64_t doubts = 0;
#define PUT_REALS(T, narrowed, widened, exponent)                                           \
    if (rounds) EACH(                                                                       \
        AS(T, to) = narrowed(from[i]);                                                      \
        doubts |= (bits_of(fabs(from[i])) + ((UINT64_C(1025) - exponent) << 52)) >> 63)     \
    else EACH(doubts |= bits_of(widened(AS(T, to) = narrowed(from[i]))) ^ bits_of(from[i])) \
    if (doubts) EACH(                                                                       \
        const double kept = widened(AS(T, to));                                             \
        if (kept != from[i] && kept == kept && (!rounds || isinf(kept))) return 0)          \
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
    return (is_real(given) ? truncate_reals(integers, from, n)
                           : load_integers(integers, from, given, n)) &&
           put_integers(to, kind, integers, n);
}

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32)
/* The same loops on wider registers, where the CPU has them. NumPy's casts do likewise. */
__attribute__((target("avx2"), flatten)) static int cast_wide_chunk(
    void *to, int kind, const void *from, int given, int64_t n, int rounds) {
    return cast_chunk(to, kind, from, given, n, rounds);
}
#define CAST_CHUNK (n >= 64 && __builtin_cpu_supports("avx2") ? cast_wide_chunk : cast_chunk)
#else
#define CAST_CHUNK cast_chunk
#endif

int cast(void *to, int kind, const void *from, int given, int64_t n, int rounds) {
    const int64_t size = size_of(kind), given_size = size_of(given);
    if (kind == given) return copy_small(to, from, (size_t)(n * size)), 1;
    for (int64_t at = 0; at < n; at += CHUNK)
        if (!CAST_CHUNK((char *)to + at * size, kind, (const char *)from + at * given_size, given,
                        least(n - at, CHUNK), rounds))
            return 0;
    return 1;
}

int kind_of(PyArray_Descr *dtype) {
    static int bfloat16 = -1; /* NumPy numbers it when ml_dtypes is imported. */
    const int type = dtype->type_num;
    if (type < NPY_USERDEF)
        return (type >= 0 && type <= NPY_DOUBLE) || type == NPY_HALF ? type : OTHER_KIND;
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
