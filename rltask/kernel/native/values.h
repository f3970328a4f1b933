/* Turning a caller's values into rows of their columns. fallback/values.py has the rules. */
#pragma once
#include "casts.h"
#include "columns.h"

enum { OF_STEP, OF_OBSERVATION, OF_REWARD, OF_RETURN, OF_HAS_DIST_INPUTS, OF_HAS_EXTRAS, OF_GAP };
enum { ANY_ROWS = -1 };

/* The axes that a value has before those of a row: time, environments, both or neither. */
typedef struct { int rank; int64_t sizes[2]; } Lead;

/* Contiguous values, which lie in `array` or else in `number`. Without `rows`, each is `fill`. */
typedef struct {
    const char *rows;
    PyArrayObject *array;
    int fill, is_strided;
    int64_t by_time, by_env; /* If it is strided, only each row is contiguous. */
    Number number;
} Source;

/* A layout.Form with the columns that it describes, and a source for each of those. */
typedef struct {
    const Columns *columns;
    const int64_t *roles;
    View fixed;
    PyObject *blocks, *examples, *nests;
    Source *sources, few[8]; /* Most schemas' sources need no allocation. */
} Values;

/* Reads the arguments `columns`, `blocks` and `form`. Call `close_values` afterwards. */
void open_values(Values *v, Arguments *a);
void close_values(Values *v);
void clear_sources(const Values *v);

/* Each of these returns 1, or 0 if the value does not fit, or -1. Each may run bytecode. */
int read_leaf(Values *v, int64_t column, PyObject *value, const Lead *lead);
int read_nest(Values *v, PyObject *form, PyObject *value, const Lead *lead, int depth);
int read_rewards(Source *source, PyObject *value, const Lead *lead); /* As floats or doubles. */
int read_flags(Source *source, PyObject *value, const Lead *lead);

/* Returns nested lists as an array, or None if fields.as_leaf must judge them, or NULL. With a
 * `cell` of the fallback's CELLS it reads text or Ragged lists, or just one, into this dtype. */
PyObject *array_of_lists(PyObject *value, PyArray_Descr *dtype, PyObject *cell);

/* Assigns a source's ith row, counted along all its leading axes, to a row of text or lists. */
int put_cell(const Values *v, int64_t column, Place at, PyArrayObject *source, int64_t i);
