/* Converting values. What NumPy cannot read by itself is left to fallback/values.py. */
#include "values.h"

#include <math.h>

#define ARRAY(object) ((PyArrayObject *)(object))
#define EACH_INTEGER(F)                                                              \
    F(BOOL, npy_bool, 0, 1) F(BYTE, npy_byte, SCHAR_MIN, SCHAR_MAX)                  \
    F(UBYTE, npy_ubyte, 0, UCHAR_MAX) F(SHORT, short, SHRT_MIN, SHRT_MAX)            \
    F(USHORT, npy_ushort, 0, USHRT_MAX) F(INT, int, INT_MIN, INT_MAX)                \
    F(UINT, npy_uint, 0, UINT_MAX) F(LONG, long, LONG_MIN, LONG_MAX)                 \
    F(LONGLONG, long long, LLONG_MIN, LLONG_MAX)

static PyObject *ask(const char *function, PyObject *first, PyObject *second) {
    static PyObject *rules;
    if (!rules && !(rules = PyImport_ImportModule("rltask.kernel.fallback.values"))) return NULL;
    return PyObject_CallMethod(rules, function, second ? "(OO)" : "(O)", first, second);
}

/* These two write a number as one of NumPy's plain types, and say whether that is exact. */
static inline int put_integer(char *to, int type, int64_t value) {
#define PUT(NAME, T, lowest, highest) \
    case NPY_##NAME: *(T *)to = (T)value; return value >= (lowest) && value <= (highest);
    double real;
    switch (type) {
        EACH_INTEGER(PUT)
    case NPY_FLOAT: real = *(float *)to = (float)value; break;
    default: real = *(double *)to = (double)value;
    }
    return real < 0x1p63 && (int64_t)real == value;
}

static inline int put_real(char *to, int type, double value) {
    if (type == NPY_DOUBLE) return *(double *)to = value, 1;
    if (type != NPY_FLOAT)
        return value >= -0x1p63 && value < 0x1p63 && (double)(int64_t)value == value &&
               put_integer(to, type, (int64_t)value);
    if (fabs(value) > FLT_MAX && !isinf(value)) return 0;
    return (*(float *)to = (float)value) == value || value != value;
}

static inline int is_plain(int type) {
    return type >= 0 && type <= NPY_DOUBLE && type != NPY_ULONG && type != NPY_ULONGLONG;
}

static inline int is_short_float(int type) { /* Such as float16 and bfloat16. */
    return type >= NPY_HALF && PyArray_CanCastSafely(type, NPY_DOUBLE);
}

/* Makes a new reference the source's array. None does not fit, and NULL is an error. */
static int hold(Source *source, PyObject *array) {
    Py_XDECREF((PyObject *)source->array);
    source->array = array && PyArray_Check(array) ? ARRAY(array) : NULL;
    source->rows = source->array ? PyArray_DATA(source->array) : NULL;
    if (!source->array) Py_XDECREF(array);
    return array ? !!source->array : -1;
}

/* Holds any value as an array of its own dtype. */
static int hold_any(Source *source, PyObject *value, int is_number) {
    if (PyArray_CheckExact(value) && is_number) return hold(source, Py_NewRef(value));
    /* A scalar of NumPy's, or JAX's array. A subclass of ndarray may have a mask. */
    if (is_number && PyObject_CheckBuffer(value) && !PyArray_Check(value)) {
        PyObject *array = PyArray_FromAny(value, NULL, 0, 0, NPY_ARRAY_ENSUREARRAY, NULL);
        if (array || !PyErr_ExceptionMatches(PyExc_Exception)) return hold(source, array);
        PyErr_Clear();
    }
    return hold(source, ask("as_array", value, NULL));
}

/* Makes the held array contiguous and aligned, in a dtype that is known to hold its values. */
static int recast(Source *source, int type) {
    PyArrayObject *array = source->array;
    if (PyArray_TYPE(array) == type && PyArray_ISCARRAY_RO(array)) return 1;
    const int flags = NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST;
    return hold(source, PyArray_FromArray(array, PyArray_DescrFromType(type), flags));
}

/* Likewise for a plain type, if that holds the values exactly. */
static int convert(Source *source, int type) {
    const int given = PyArray_TYPE(source->array), is_real = given > NPY_ULONGLONG;
    if (given == type || (given < NPY_LONG && PyArray_CanCastSafely(given, type)))
        return recast(source, type);
    if (recast(source, is_real ? NPY_DOUBLE : NPY_INT64) < 0) return -1;
    PyArrayObject *wide = source->array;
    PyObject *made = PyArray_SimpleNew(PyArray_NDIM(wide), PyArray_DIMS(wide), type);
    if (!made) return -1;
    const npy_intp n = PyArray_SIZE(wide), size = PyArray_ITEMSIZE(ARRAY(made));
    char *to = PyArray_DATA(ARRAY(made));
    int is_exact = 1;
    for (npy_intp i = 0; is_exact && i < n; i++, to += size)
        is_exact = is_real ? put_real(to, type, ((const double *)source->rows)[i])
                           : put_integer(to, type, ((const int64_t *)source->rows)[i]);
    return hold(source, made) && is_exact;
}

/* Returns whether one of Python's own numbers fits a plain type, or -1 if it is not one. */
static inline int read_number(Source *source, PyObject *value, int type) {
    char *to = (char *)&source->number;
    source->rows = to;
    if (PyFloat_CheckExact(value)) return put_real(to, type, PyFloat_AsDouble(value));
    if (!PyLong_CheckExact(value) && !PyBool_Check(value)) return -1;
    int overflows;
    const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflows);
    return overflows ? -1 : put_integer(to, type, integer);
}

static inline int has_lead(PyArrayObject *array, const Lead *lead, int rank) {
    int fits = PyArray_NDIM(array) == lead->rank + rank;
    for (int d = 0; fits && d < lead->rank; d++)
        fits = lead->sizes[d] == ANY_ROWS || PyArray_DIM(array, d) == lead->sizes[d];
    return fits;
}

static inline int has_shape(PyArrayObject *array, PyArrayObject *example, const Lead *lead) {
    const int rank = PyArray_NDIM(example) - 1;
    int fits = has_lead(array, lead, rank);
    for (int d = 0; fits && d < rank; d++)
        fits = PyArray_DIM(array, lead->rank + d) == PyArray_DIM(example, 1 + d);
    return fits;
}

int read_leaf(Values *v, int64_t column, PyObject *value, const Lead *lead) {
    PyArrayObject *example = ARRAY(PyTuple_GetItem(v->examples, (Py_ssize_t)column));
    if (!example) return -1;
    if (!PyArray_CheckExact((PyObject *)example) || !PyArray_NDIM(example))
        return fail("an example is not an array of rows");
    PyArray_Descr *dtype = PyArray_DESCR(example);
    const int type = PyArray_TYPE(example), is_number = !PyDataType_REFCHK(dtype);
    int64_t size = is_number * PyArray_ITEMSIZE(example);
    for (int d = 1; d < PyArray_NDIM(example); d++) size *= PyArray_DIM(example, d);
    if (size != v->columns->row_bytes[column] || !PyArray_ISNOTSWAPPED(example))
        return fail("an example does not match its column");
    Source *source = &v->sources[column];
    int fits;
    if (!lead->rank && PyArray_NDIM(example) == 1 && is_plain(type)) {
        if ((fits = read_number(source, value, type)) >= 0) return fits;
        if (Py_IS_TYPE(value, dtype->typeobj))
            return PyArray_ScalarAsCtype(value, &source->number), 1;
    }
    const int is_alike = PyArray_CheckExact(value) && PyArray_DESCR(ARRAY(value)) == dtype;
    if ((fits = hold_any(source, value, is_number || is_alike)) < 1) return fits;
    PyArrayObject *array = source->array;
    const int given = PyArray_TYPE(array);
    if (!has_shape(array, example, lead)) return 0;
    if (PyArray_DESCR(array) == dtype && PyArray_IS_C_CONTIGUOUS(array)) return 1;
    if (given == NPY_UBYTE && PyTypeNum_ISFLOAT(type) && PyArray_NDIM(example) > 1 &&
        v->roles[column] == OF_OBSERVATION)
        return 0;
    if (is_plain(type) && (is_plain(given) || is_short_float(given)))
        return convert(source, type);
    if ((fits = hold(source, ask("cast", (PyObject *)array, (PyObject *)dtype))) < 1) return fits;
    array = source->array;
    return has_shape(array, example, lead) && PyArray_IS_C_CONTIGUOUS(array) &&
           PyArray_EquivArrTypes(array, example);
}

int read_nest(Values *v, PyObject *form, PyObject *value, const Lead *lead, int depth) {
    if (!form) return -1;
    if (form == Py_None || value == Py_None) return value == form;
    if (PyLong_CheckExact(form)) return read_leaf(v, PyLong_AsSsize_t(form), value, lead);
    enum { CLASS, PARTS }; /* Of a layout.Branch. */
    PyObject *parts = PyTuple_GetItem(form, PARTS), *key, *part;
    if (!parts || depth > 32) return fail("a form is not valid");
    const int is_dict = PyDict_CheckExact(parts);
    const int is_open = (PyObject *)Py_TYPE(value) == PyTuple_GetItem(form, CLASS) ||
                        (is_dict && PyDict_CheckExact(value));
    if (!(value = is_open ? Py_NewRef(value) : ask("opened", form, value))) return -1;
    int fits = is_dict ? PyDict_Check(value) && PyDict_Size(value) == PyDict_Size(parts)
                       : PyTuple_Check(value) && PyTuple_Size(value) == PyTuple_Size(parts);
    for (Py_ssize_t at = 0; is_dict && fits > 0 && PyDict_Next(parts, &at, &key, &part);) {
        PyObject *own = Py_XNewRef(PyDict_GetItemWithError(value, key));
        fits = own ? read_nest(v, part, own, lead, depth + 1) : -!!PyErr_Occurred();
        Py_XDECREF(own);
    }
    for (Py_ssize_t i = 0; !is_dict && fits > 0 && i < PyTuple_Size(parts); i++)
        fits = read_nest(v, PyTuple_GetItem(parts, i), PyTuple_GetItem(value, i), lead, depth + 1);
    Py_DECREF(value);
    return fits;
}

/* Holds one real number for each environment. */
static int hold_each(Source *source, PyObject *value, const Lead *lead) {
    const int fits = hold_any(source, value, 1);
    PyArrayObject *array = source->array;
    if (fits < 1) return fits;
    const int type = PyArray_TYPE(array);
    return (lead->rank ? has_lead(array, lead, 0) : PyArray_SIZE(array) == 1) &&
           (PyTypeNum_ISINTEGER(type) || is_plain(type) || is_short_float(type));
}

int read_rewards(Source *source, PyObject *value, const Lead *lead) {
    if (!lead->rank && read_number(source, value, NPY_DOUBLE) >= 0) return 1;
    if (!lead->rank && PyArray_IsScalar(value, Double))
        return PyArray_ScalarAsCtype(value, &source->number), 1;
    if (!lead->rank && PyArray_IsScalar(value, Float)) {
        float narrow;
        PyArray_ScalarAsCtype(value, &narrow);
        return source->number.real = narrow, 1;
    }
    const int fits = hold_each(source, value, lead);
    if (fits < 1) return fits;
    return recast(source, PyArray_TYPE(source->array) == NPY_FLOAT ? NPY_FLOAT : NPY_DOUBLE);
}

int read_flags(Source *source, PyObject *value, const Lead *lead) {
    if (value == Py_False || (!lead->rank && value == PyArrayScalar_False)) return 1;
    if (value == PyArrayScalar_True) value = Py_True;
    if (!lead->rank && read_number(source, value, NPY_BOOL) > 0) return 1;
    const int fits = hold_each(source, value, lead);
    if (fits < 1) return fits;
    return (PyArray_TYPE(source->array) <= NPY_ULONGLONG ? recast : convert)(source, NPY_BOOL);
}

int put_cell(const Values *v, int64_t column, Place at, PyArrayObject *source, int64_t i) {
    const Extent *e = v->columns->extents + at.extent;
    PyObject *block = PyTuple_GetItem(v->blocks, (Py_ssize_t)e->block);
    PyObject *arrays = block ? PyObject_GetAttrString(block, "columns") : NULL;
    PyObject *target = arrays ? PyTuple_GetItem(arrays, (Py_ssize_t)column) : NULL;
    PyArrayObject *example = target ? ARRAY(PyTuple_GetItem(v->examples, (Py_ssize_t)column)) : NULL;
    PyObject *cell = !example ? NULL : source ? Py_NewRef((PyObject *)source) : PyLong_FromLong(0);
    for (int d = 0; cell && source && d <= PyArray_NDIM(source) - PyArray_NDIM(example); d++) {
        const int64_t inner = d < PyArray_NDIM(source) - PyArray_NDIM(example) ? PyArray_DIM(source, 1) : 1;
        PyObject *outer = cell;
        cell = PySequence_GetItem(outer, (Py_ssize_t)(i / inner));
        i %= inner;
        Py_DECREF(outer);
    }
    const int status = cell ? PySequence_SetItem(target, (Py_ssize_t)(e->offset + at.offset), cell) : -1;
    Py_XDECREF(cell);
    Py_XDECREF(arrays);
    return status;
}

void open_values(Values *v, Arguments *a) {
    v->sources = NULL;
    v->columns = next_columns(a);
    v->blocks = next_of_type(a, &PyTuple_Type);
    PyObject *items[3];
    Arguments form = open_group(a, items, 3);
    const View roles = READ(&form);
    v->examples = next_of_type(&form, &PyTuple_Type);
    v->nests = next_of_type(&form, &PyTuple_Type);
    close_group(a, &form);
    if (a->has_failed) return;
    const int64_t width = v->columns->n_columns, *role = v->roles = roles.buf;
    int is_valid = count_of(&roles, 8) == width && v->columns->is_writable;
    for (int64_t c = 0; is_valid && c < width; c++)
        is_valid = (role[c] != OF_REWARD && role[c] != OF_RETURN) || v->columns->row_bytes[c] == 4;
    if (is_valid) v->sources = width <= 8 ? v->few : PyMem_Malloc((size_t)width * sizeof(Source));
    if (!v->sources) a->has_failed = is_valid ? !PyErr_NoMemory() : fail("a form does not match");
    for (int64_t c = 0; v->sources && c < width; c++) v->sources[c] = (Source){0};
}

void clear_sources(const Values *v) {
    for (int64_t c = 0; v->sources && c < v->columns->n_columns; c++) {
        Py_CLEAR(v->sources[c].array);
        v->sources[c].rows = NULL;
    }
}

void close_values(Values *v) {
    clear_sources(v);
    if (v->sources != v->few) PyMem_Free(v->sources);
}
