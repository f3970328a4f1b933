/* Converting values. What NumPy cannot read by itself is left to fallback/values.py. */
#include "values.h"

#define ARRAY(object) ((PyArrayObject *)(object))
#define IS_MAPPING(object) (PyType_GetFlags(Py_TYPE(object)) & 1 << 6) /* As `match` tells. */

/* Returns a name as a str that is kept in a static variable, or NULL. */
static PyObject *kept(PyObject **name, const char *text) {
    return *name ? *name : (*name = PyUnicode_InternFromString(text));
}

static PyObject *rule(const char *name) {
    static PyObject *rules;
    if (!rules && !(rules = PyImport_ImportModule("rltask.kernel.fallback.values"))) return NULL;
    return PyObject_GetAttrString(rules, name);
}

/* The arguments end at the first NULL. */
static PyObject *ask(const char *name, PyObject *first, PyObject *second, PyObject *third) {
    PyObject *function = rule(name);
    PyObject *answer =
        function ? PyObject_CallFunctionObjArgs(function, first, second, third, NULL) : NULL;
    Py_XDECREF(function);
    return answer;
}

/* Makes a new reference the source's array. None does not fit, and NULL is an error. */
static int hold(Source *source, PyObject *array) {
    Py_XDECREF((PyObject *)source->array);
    source->array = array && PyArray_Check(array) ? ARRAY(array) : NULL;
    source->rows = source->array ? PyArray_DATA(source->array) : NULL;
    source->is_strided = 0;
    if (!source->array) Py_XDECREF(array);
    return array ? !!source->array : -1;
}

/* Returns the type of a buffer's items if they are plain numbers, or else -1. */
static int type_of(const Py_buffer *buffer) {
    static const char codes[] = "?bBhHiIqQefd", sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 4, 8};
    static const int types[] = {NPY_BOOL,  NPY_INT8,   NPY_UINT8, NPY_INT16,  NPY_UINT16, NPY_INT32,
                                NPY_UINT32, NPY_INT64, NPY_UINT64, NPY_HALF, NPY_FLOAT, NPY_DOUBLE};
    const char *format = buffer->format ? buffer->format + (buffer->format[0] == '=') : "";
    const char *code = format[0] && !format[1] ? strchr(codes, format[0]) : NULL;
    return code && sizes[code - codes] == buffer->itemsize ? types[code - codes] : -1;
}

/* Returns an array of a buffer. A small one is copied, in half the time that NumPy's view takes. */
static PyObject *array_of_buffer(PyObject *value) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(value, &buffer, PyBUF_RECORDS_RO) < 0) return NULL;
    const int type = type_of(&buffer);
    const int is_copied = type >= 0 && buffer.len <= 16384 && PyBuffer_IsContiguous(&buffer, 'C');
    PyObject *array = is_copied ? PyArray_SimpleNew(buffer.ndim, (npy_intp *)buffer.shape, type)
                                : PyArray_FromAny(value, NULL, 0, 0, NPY_ARRAY_ENSUREARRAY, NULL);
    if (array && is_copied && buffer.len)
        memcpy(PyArray_DATA(ARRAY(array)), buffer.buf, (size_t)buffer.len);
    PyBuffer_Release(&buffer);
    return array;
}

/* Returns another library's array, a scalar or a list as NumPy's array, or else None or NULL. */
static PyObject *handed_over(PyObject *value) {
    static PyObject *method;
    if (PyList_CheckExact(value)) return array_of_lists(value, NULL, NULL);
    /* A subclass of ndarray may have a mask. */
    if (PyArray_Check(value) || PyTuple_Check(value) || IS_MAPPING(value))
        return Py_NewRef(Py_None);
    if (PyByteArray_Check(value) || PyMemoryView_Check(value)) return Py_NewRef(Py_None);
    if (PyLong_Check(value) || PyBytes_Check(value) || PyArray_IsScalar(value, Generic))
        return PyArray_FromAny(value, NULL, 0, 0, NPY_ARRAY_ENSUREARRAY, NULL);
    if (PyObject_CheckBuffer(value)) { /* JAX's cheapest way, for the arrays that it allows. */
        PyObject *array = array_of_buffer(value);
        if (array || !PyErr_ExceptionMatches(PyExc_Exception)) return array;
        PyErr_Clear();
    }
    return kept(&method, "__array__") ? PyObject_CallMethodObjArgs(value, method, NULL) : NULL;
}

/* Holds any value as an array of its own dtype. */
static int hold_any(Source *source, PyObject *value) {
    PyObject *array = PyArray_CheckExact(value) ? Py_NewRef(value) : handed_over(value);
    if (array ? PyArray_CheckExact(array) : !PyErr_ExceptionMatches(PyExc_Exception))
        return hold(source, array);
    PyErr_Clear();
    Py_XDECREF(array);
    return hold(source, ask("as_array", value, NULL, NULL));
}

/* Likewise for a column of text, bytes or Ragged lists. */
static int hold_cells(Source *source, PyObject *value, PyArray_Descr *dtype) {
    static PyObject *cells;
    const int is_array = PyArray_CheckExact(value);
    const int type = is_array ? PyArray_TYPE(ARRAY(value)) : 0;
    if (is_array && PyArray_DESCR(ARRAY(value)) == dtype) return hold(source, Py_NewRef(value));
    if (!cells && !(cells = rule("CELLS"))) return -1;
    PyObject *cell = PyDict_GetItemWithError(cells, (PyObject *)dtype);
    if (!cell) return PyErr_Occurred() ? -1 : fail("an example holds other objects than cells");
    PyObject *lists =
        type == NPY_OBJECT || type == NPY_UNICODE ? PyArray_ToList(ARRAY(value)) : Py_NewRef(value);
    const int fits = lists ? hold(source, array_of_lists(lists, dtype, cell)) : -1;
    Py_XDECREF(lists);
    if (fits < 0) return -1;
    if (fits && (!is_array || PyArray_NDIM(source->array) == PyArray_NDIM(ARRAY(value))))
        return fits;
    return hold(source, ask("as_array", value, NULL, NULL));
}

/* Makes the held array contiguous and aligned, in a dtype that is known to hold its values. */
static int recast(Source *source, int type) {
    PyArrayObject *array = source->array;
    if (PyArray_TYPE(array) == type && PyArray_ISCARRAY_RO(array)) return 1;
    const int flags = NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST;
    return hold(source, PyArray_FromArray(array, PyArray_DescrFromType(type), flags));
}

/* Likewise for any type that keeps the values, as `cast` defines it. */
static int convert(Source *source, int type, int rounds) {
    const int given = PyArray_TYPE(source->array);
    const int given_kind = kind_of(PyArray_DESCR(source->array));
    const int is_safe = (given < NPY_LONG || given == NPY_FLOAT) && type <= NPY_DOUBLE &&
                        PyArray_SIZE(source->array) > 1024 && PyArray_CanCastSafely(given, type);
    if (given_kind != OTHER_KIND && (given == type || is_safe)) return recast(source, type);
    if (given_kind != OTHER_KIND && recast(source, given) < 0) return -1;
    PyArrayObject *array = source->array;
    PyObject *made = PyArray_SimpleNew(PyArray_NDIM(array), PyArray_DIMS(array), type);
    if (!made) return -1;
    PyArray_Descr *dtype = PyArray_DESCR(ARRAY(made));
    const int kind = kind_of(dtype);
    if (kind != OTHER_KIND && given_kind != OTHER_KIND &&
        cast(PyArray_DATA(ARRAY(made)), kind, source->rows, given_kind, PyArray_SIZE(array),
             rounds))
        return hold(source, made);
    PyObject *judged =
        ask("cast", (PyObject *)array, (PyObject *)dtype, rounds ? Py_True : Py_False);
    const int fits = hold(source, judged) < 0 ? -1
                     : source->array && PyArray_SAMESHAPE(source->array, ARRAY(made)) &&
                           PyArray_ISCARRAY_RO(source->array) &&
                           PyArray_EquivArrTypes(source->array, ARRAY(made));
    Py_DECREF(made);
    return fits;
}

/* Returns whether a value is a scalar that is sure to fit a kind, and then holds it as that. */
static inline int read_number(Source *source, PyObject *value, int kind, int rounds) {
    Number number;
    const int given = read_scalar(&number, value);
    source->rows = (char *)&source->number;
    if (given == kind) return source->number = number, 1;
    return given != OTHER_KIND && cast(&source->number, kind, &number, given, 1, rounds);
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

/* Says whether an array is contiguous along all axes but the first two. */
static int has_plain_rows(PyArrayObject *array) {
    npy_intp size = PyArray_ITEMSIZE(array);
    for (int d = PyArray_NDIM(array) - 1; d > 1; size *= PyArray_DIM(array, d--))
        if (PyArray_DIM(array, d) > 1 && PyArray_STRIDE(array, d) != size) return 0;
    return 1;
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
    const int is_fixed = column < v->fixed.len && ((const char *)v->fixed.buf)[column];
    if (!lead->rank && PyArray_NDIM(example) == 1) {
        const int kind = kind_of(dtype);
        source->rows = (char *)&source->number;
        if (kind >= 0 && Py_IS_TYPE(value, dtype->typeobj))
            return PyArray_ScalarAsCtype(value, &source->number), 1;
        if (kind != OTHER_KIND && read_number(source, value, kind, is_fixed)) return 1;
    }
    const int fits = is_number ? hold_any(source, value) : hold_cells(source, value, dtype);
    if (fits < 1) return fits;
    PyArrayObject *array = source->array;
    if (!has_shape(array, example, lead)) return 0;
    if (PyArray_DESCR(array) == dtype && PyArray_IS_C_CONTIGUOUS(array)) return 1;
    /* A rollout often lies environment by environment, as it will in the store. */
    if (PyArray_DESCR(array) == dtype && size && lead->rank == 2 && has_plain_rows(array)) {
        source->by_time = PyArray_STRIDE(array, 0), source->by_env = PyArray_STRIDE(array, 1);
        return source->is_strided = 1;
    }
    if (!is_number && !PyArray_EquivArrTypes(array, example)) return 0;
    if (!is_number) return hold(source, PyArray_NewCopy(array, NPY_CORDER));
    if (PyArray_TYPE(array) == NPY_UBYTE && dtype->kind == 'f' && PyArray_NDIM(example) > 1 &&
        v->roles[column] == OF_OBSERVATION && !is_fixed)
        return 0;
    return convert(source, type, is_fixed);
}

enum { CLASS, PARTS, FLAGS };  /* Of a layout.Branch. */
enum { NAMES = 1, STATIC };    /* Of a nest.Maker, after its class. */

/* Returns the parts of a dataclass, in a tuple. */
static PyObject *opened_dataclass(PyObject *form, PyObject *maker, PyObject *value) {
    PyObject *names = PyTuple_GetItem(maker, NAMES), *fixed = PyTuple_GetItem(maker, STATIC);
    PyObject *name, *held;
    if (!fixed || !PyTuple_Check(names) || !PyDict_Check(fixed))
        return fail("a form is not valid"), NULL;
    for (Py_ssize_t at = 0; PyDict_Next(fixed, &at, &name, &held);) {
        PyObject *own = PyObject_GetAttr(value, name);
        if (!own) return NULL;
        const int is_same = own == held;
        Py_DECREF(own);
        if (!is_same) return ask("opened", form, value, NULL);
    }
    PyObject *parts = PyTuple_New(PyTuple_Size(names));
    for (Py_ssize_t i = 0; parts && i < PyTuple_Size(names); i++) {
        PyObject *part = PyObject_GetAttr(value, PyTuple_GetItem(names, i));
        if (!part || PyTuple_SetItem(parts, i, part) < 0) Py_CLEAR(parts);
    }
    return parts;
}

/* Returns a value's parts, in a dict or a tuple as a layout.Branch has them, or else None. */
static PyObject *opened(PyObject *form, PyObject *value, int is_dict) {
    PyObject *make = PyTuple_GetItem(form, CLASS), *type = (PyObject *)Py_TYPE(value);
    if (type == make || (is_dict && PyDict_CheckExact(value))) return Py_NewRef(value);
    if (PyTuple_Check(make) && PyTuple_Size(make) && type == PyTuple_GetItem(make, CLASS))
        return opened_dataclass(form, make, value);
    return ask("opened", form, value, NULL);
}

/* A part that has a flag may be None, and its flag may be left out. */
static int read_dict(Values *v, PyObject *form, PyObject *value, const Lead *lead, int depth) {
    PyObject *parts = PyTuple_GetItem(form, PARTS), *flags = PyTuple_GetItem(form, FLAGS);
    PyObject *key, *part;
    if (!flags) return -1;
    Py_ssize_t n_missing = 0, n_made = 0;
    int fits = 1;
    for (Py_ssize_t at = 0; fits > 0 && PyDict_Next(parts, &at, &key, &part);) {
        PyObject *own = Py_XNewRef(PyDict_GetItemWithError(value, key));
        PyObject *flag = own && flags != Py_None ? PyDict_GetItemWithError(flags, key) : NULL;
        if (flag && !PyDict_GetItemWithError(value, flag) && !PyErr_Occurred()) {
            PyObject *number = PyDict_GetItemWithError(parts, flag);
            const int64_t column = number ? PyLong_AsLongLong(number) : -1;
            if (column < 0 || column >= v->columns->n_columns) fail("a form is not valid");
            else v->sources[column].fill = own != Py_None, n_made++;
        }
        if ((!own || flags != Py_None) && PyErr_Occurred()) fits = -1;
        else if (!own) n_missing++;
        else if (!flag || own != Py_None) fits = read_nest(v, part, own, lead, depth + 1);
        Py_XDECREF(own);
    }
    if (fits < 1) return fits;
    return n_missing == n_made && PyDict_Size(value) + n_made == PyDict_Size(parts);
}

int read_nest(Values *v, PyObject *form, PyObject *value, const Lead *lead, int depth) {
    if (!form) return -1;
    if (form == Py_None || value == Py_None) return value == form;
    if (PyLong_CheckExact(form)) return read_leaf(v, PyLong_AsSsize_t(form), value, lead);
    PyObject *parts = PyTuple_GetItem(form, PARTS);
    if (!parts || depth > 32) return fail("a form is not valid");
    const int is_dict = PyDict_CheckExact(parts);
    if (!(value = opened(form, value, is_dict))) return -1;
    int fits = is_dict ? PyDict_Check(value)
                       : PyTuple_Check(value) && PyTuple_Size(value) == PyTuple_Size(parts);
    if (is_dict && fits) fits = read_dict(v, form, value, lead, depth);
    for (Py_ssize_t i = 0; !is_dict && fits > 0 && i < PyTuple_Size(parts); i++)
        fits = read_nest(v, PyTuple_GetItem(parts, i), PyTuple_GetItem(value, i), lead, depth + 1);
    Py_DECREF(value);
    return fits;
}

/* Holds one real number for each environment. */
static int hold_each(Source *source, PyObject *value, const Lead *lead) {
    const int fits = hold_any(source, value);
    PyArrayObject *array = source->array;
    if (fits < 1) return fits;
    const int type = PyArray_TYPE(array);
    return (lead->rank ? has_lead(array, lead, 0) : PyArray_SIZE(array) == 1) &&
           (kind_of(PyArray_DESCR(array)) != OTHER_KIND ||
            (type >= NPY_USERDEF && PyArray_CanCastSafely(type, NPY_DOUBLE)));
}

int read_rewards(Source *source, PyObject *value, const Lead *lead) {
    if (!lead->rank && read_number(source, value, NPY_DOUBLE, 0)) return 1;
    const int fits = hold_each(source, value, lead);
    if (fits < 1) return fits;
    return recast(source, PyArray_TYPE(source->array) == NPY_FLOAT ? NPY_FLOAT : NPY_DOUBLE);
}

int read_flags(Source *source, PyObject *value, const Lead *lead) {
    if (value == Py_False || (!lead->rank && value == PyArrayScalar_False)) return 1;
    if (!lead->rank && read_number(source, value, NPY_BOOL, 0)) return 1;
    const int fits = hold_each(source, value, lead);
    if (fits < 1) return fits;
    if (PyArray_TYPE(source->array) <= NPY_ULONGLONG) return recast(source, NPY_BOOL);
    return convert(source, NPY_BOOL, 0);
}

FUNCTION(gaps) {
    Arguments a = {args, n_args, 0};
    PyObject *discounts = next_object(&a), *shape = next_of_type(&a, &PyTuple_Type), *gaps = NULL;
    if (a.has_failed) return NULL;
    if (PyTuple_Size(shape) > 2) return fail("a lead is not valid"), NULL;
    Lead lead = {(int)PyTuple_Size(shape), {0}};
    npy_intp sizes[2] = {0};
    for (int d = 0; d < lead.rank; d++)
        if ((lead.sizes[d] = sizes[d] = PyLong_AsSsize_t(PyTuple_GetItem(shape, d))) < 0)
            return fail("a lead is not valid"), NULL;
    Source given = {0};
    int fits = read_rewards(&given, discounts, &lead);
    if (fits > 0 && !(gaps = PyArray_SimpleNew(lead.rank, sizes, NPY_DOUBLE))) fits = -1;
    const int is_narrow = given.array && PyArray_TYPE(given.array) == NPY_FLOAT;
    for (npy_intp i = 0, n = gaps ? PyArray_SIZE(ARRAY(gaps)) : 0; fits > 0 && i < n; i++) {
        const double discount =
            is_narrow ? ((const float *)given.rows)[i] : ((const double *)given.rows)[i];
        if ((fits = discount >= -1 && discount <= 1))
            ((double *)PyArray_DATA(ARRAY(gaps)))[i] = 1 - (double)(float)discount;
    }
    Py_XDECREF((PyObject *)given.array);
    if (fits > 0) return gaps;
    Py_XDECREF(gaps);
    return none_unless_failed(fits);
}

static inline int holds_cells(PyArrayObject *array, int64_t row, int64_t width) {
    return PyDataType_REFCHK(PyArray_DESCR(array)) &&
           PyArray_ITEMSIZE(array) == sizeof(PyObject *) && PyArray_IS_C_CONTIGUOUS(array) &&
           row >= 0 && product_fits(row + 1, width, PyArray_SIZE(array));
}

static int copy_cells(PyArrayObject *target, int64_t row, PyArrayObject *source, int64_t i) {
    const int64_t width = PyArray_SIZE(target) / most(PyArray_DIM(target, 0), 1);
    if (!holds_cells(target, row, width) || !PyArray_ISWRITEABLE(target) ||
        (source && !holds_cells(source, i, width)))
        return fail("a block does not match its column");
    PyObject **to = (PyObject **)PyArray_DATA(target) + row * width;
    PyObject **from = source ? (PyObject **)PyArray_DATA(source) + i * width : NULL;
    for (int64_t j = 0; j < width; j++) {
        PyObject *old = to[j];
        to[j] = from ? Py_XNewRef(from[j]) : PyLong_FromLong(0);
        Py_XDECREF(old);
    }
    return 0;
}

int put_cell(const Values *v, int64_t column, Place at, PyArrayObject *source, int64_t i) {
    static PyObject *name;
    const Extent *e = v->columns->extents + at.extent;
    PyObject *block = PyTuple_GetItem(v->blocks, (Py_ssize_t)e->block);
    PyObject *arrays = block && kept(&name, "columns") ? PyObject_GetAttr(block, name) : NULL;
    PyObject *target = arrays ? PyTuple_GetItem(arrays, (Py_ssize_t)column) : NULL;
    int status = target ? 0 : -1;
    if (target && (!PyArray_CheckExact(target) || !PyArray_NDIM(ARRAY(target))))
        status = fail("a block does not match its column");
    if (!status && PyDataType_REFCHK(PyArray_DESCR(ARRAY(target)))) /* Or its rows have no bytes. */
        status = copy_cells(ARRAY(target), e->offset + at.offset, source, i);
    Py_XDECREF(arrays);
    return status;
}

void open_values(Values *v, Arguments *a) {
    v->sources = NULL;
    v->columns = next_columns(a);
    v->blocks = next_of_type(a, &PyTuple_Type);
    PyObject *items[4];
    Arguments form = open_group(a, items, 4);
    const View roles = READ(&form);
    v->examples = next_of_type(&form, &PyTuple_Type);
    v->nests = next_of_type(&form, &PyTuple_Type);
    v->fixed = READ(&form);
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
        v->sources[c] = (Source){0};
    }
}

void close_values(Values *v) {
    clear_sources(v);
    if (v->sources != v->few) PyMem_Free(v->sources);
}
