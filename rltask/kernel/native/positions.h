/* An index as C sees it: which items each trajectory has, and where a drawn one lies. */
#pragma once
#include "arguments.h"
#include <numpy/random/bitgen.h>

typedef struct {
    int64_t length, min_length, live_length, margin, history, whole, stride, lead, burn_in;
} Rule;

/* Rounds towards minus infinity. */
static inline int64_t floor_of(int64_t a, int64_t stride) {
    return stride < 2 ? a : a / stride - (a % stride < 0);
}

/* Says whether a span of a rule with no lead has an item at a row. Step 0 is at `origin`. */
static inline int starts_at(Span span, int64_t stride, int64_t origin, int64_t row) {
    if (stride < 2 || row <= span.first)
        return (uint64_t)row - (uint64_t)span.first < (uint64_t)span.count;
    return (row - origin) % stride == 0 &&
           (row - origin) / stride - floor_of(span.first - origin, stride) < span.count;
}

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
    Fault fault;
} Draw;

Index next_index(Arguments *a);
Draw next_draw(Arguments *a);
/* Returns the bit generator of a NumPy Generator. */
bitgen_t *next_generator(Arguments *a);

/* Returns the row at which an entry's k-th item starts. With a lead, that may be before `first`. */
int64_t start_of(const Rule *rule, const Entry *e, int64_t first, int64_t k);

/* Works out an entry's span, and keeps it if the index has spans. `epochs` are int64. */
Fault weigh(const Index *index, int64_t at, const View *epochs, Span *span);
/* Works it out alone, whatever the entry's epoch. */
Fault span_of(const Index *index, int64_t at, Span *span);

/* Writes n positions from `start` on. `items` are rows if they `are_rows`. */
Fault place(Draw *draw, int64_t start, int64_t n, const int64_t *entries, const int64_t *items,
            int are_rows);

/* Places the n <= GROUP items from `start` on, by uniform numbers that it may overwrite. */
typedef Fault (*Chooser)(Draw *draw, const void *odds, int64_t start, int64_t n, double *uniforms);

/* Places all of a draw, with one or two numbers for `each` item, and returns what `place` does. */
PyObject *draw_all(Draw *draw, bitgen_t *bits, int each, Chooser chooser, const void *odds,
                   int is_shared);
