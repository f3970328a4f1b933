/* An index as C sees it: which items each trajectory has, and where a drawn one lies. */
#pragma once
#include "arguments.h"
#include <numpy/random/bitgen.h>

typedef struct { int64_t length, min_length, live_length, margin, history, whole; } Rule;

typedef struct {
    const Entry *table;
    Span *spans; /* One for each entry, or null. */
    int64_t entries;
    Rule rule;
} Index;

/* A draw's positions, and what is known of those that have been placed. */
typedef struct {
    Index index;
    Position *positions;
    int64_t length, n, shortest, longest, is_stale;
} Draw;

Index next_index(Arguments *a);
Draw next_draw(Arguments *a);
/* Returns the bit generator of a NumPy Generator. */
bitgen_t *next_generator(Arguments *a);

/* Works out an entry's span, and keeps it if the index has spans. Returns 0, or -1. */
int weigh(const Index *index, int64_t at, const View *epochs, Span *span);

/* Writes n positions from `start` on. `items` are rows if they `are_rows`. Returns 0, or -1. */
int place(Draw *draw, int64_t start, int64_t n, const int64_t *entries, const int64_t *items,
          int are_rows);

/* Returns what a function that has placed all of a draw returns. */
PyObject *placed(const Draw *draw);
