/* One write: a step, or a first observation, for each of a writer's lanes. */
#pragma once
#include "books.h"
#include "tape.h"

enum { CLOSE, RESET, STEP, STEP_OR_RESET };
enum { WRITTEN, NEEDS_ROOM, NO_EPISODE, BAD_REWARD, NOT_BLANK, NO_KEYS };
enum { OF_STEP, OF_OBSERVATION, OF_REWARD, OF_RETURN, OF_HAS_DIST_INPUTS, OF_HAS_EXTRAS, OF_GAP };

/* Where a column's values are: nowhere for zeros, or in `number` if Python gave a scalar. */
typedef struct {
    const char *rows;
    int is_true; /* Of a boolean column without rows: all true, and not all false. */
    union {
        int64_t integer;
        double real[4];
    } number;
} Source;

typedef struct {
    Books books;
    const Tape *tape;
    View own, totals, roles, rewards, terminated, truncated;
    int64_t mode, n;
    Source *sources;
    Place *places[2]; /* For each lane: of its step's row, and of the next. */
    char *deeds;
    double largest_reward;
    int64_t culprit, steps; /* The lane that a status is due to, and the steps that were stored. */
    PyObject *returns;      /* Of the episodes that ended. */
} Write;

/* Reads the arguments up to `mode`. */
void read_write(Write *w, Arguments *a);
/* Checks those and `roles`, and returns 0 or -1. Free `sources` afterwards. */
int open_write(Write *w);
/* Returns a status, or -1. Only WRITTEN changes the store, and sets `returns`. */
int write_all(Write *w);
