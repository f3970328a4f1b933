/* A batch that is being filled, and the part of it that a thread has in hand. */
#pragma once
#include "columns.h"
#include "odds.h"
#include "plan.h"

enum { PART = 128 };

typedef struct {
    const Plan *plan;
    const Columns *columns;
    const Position *positions; /* Its items are given by these, or else drawn by that. */
    const Choice *choice;
    double gamma;
    char *out;
    int64_t n, reach, share_size;
    volatile int has_failed; /* Some position is not valid, so the batch will be thrown away. */
} Batch;

/* A row of every column: the `at`-th of a block. */
typedef struct { char *const *bases; size_t at; } Row;

/* A checked copy of some positions: once the GIL is released, another thread may change those. */
typedef struct {
    int64_t start, n, row[PART];
    int64_t at[PART + 1];          /* Where each begins in [B, L]. All up to the next is its own. */
    int32_t rows[N_WINDOWS][PART]; /* How many each window covers. */
    int32_t is_whole[PART];        /* Whether its steps fill the width, and lie in one extent. */
    int32_t ending[PART], number[PART];
    int are_whole, are_full;       /* Whether all are whole, and whether none has padding. */
    int have_steps;                /* Whether all have some. */
    const Extent *extent[PART];    /* Of `row`. It means nothing for padding. */
    Row first[PART], after[PART];
    float weights[PART];           /* If they are drawn by mass. */
} Part;

/* Takes or draws n positions from `start` on, and finds their rows. Says whether all are valid. */
int take_part(const Batch *batch, int64_t start, int64_t n, Part *restrict part);

/* Asks memory for what the first positions will read. */
void ask_for_columns(const Batch *batch, const Part *part);
void copy_columns(Batch *batch, const Part *part);

/* Writes the outputs that are no column's. */
void make_outputs(Batch *batch, const Part *part);

static inline Row row_in(const Columns *columns, const Extent *e, int64_t row) {
    return (Row){bases_of(columns, e), (size_t)(row - e->first + e->offset)};
}

static inline const char *address(Row row, int64_t column, size_t size) {
    return row.bases[column] + row.at * size;
}

/* As `extent_of`, for a row that is likely to lie in a known extent. */
static inline const Extent *extent_near(const Columns *columns, const Extent *e, int64_t row) {
    return (uint64_t)(row - e->first) < (uint64_t)e->rows ? e : extent_of(columns, row);
}

/* Returns where in [B, L] a position of the batch begins. */
static inline uint64_t begin_of(const Batch *batch, int64_t i) {
    const uint64_t width = (uint64_t)batch->plan->width;
    if (i >= batch->n) return (uint64_t)batch->plan->n * width;
    return (uint64_t)i * width + (batch->positions ? (uint64_t)batch->positions[i].shift : 0);
}

/* Returns where an output has a position's rows. */
static inline char *out_of(const Batch *batch, const Part *part, const Output *o, int64_t i) {
    const int64_t at = o->width == 1 ? part->start + i : part->at[i];
    return batch->out + o->offset + (size_t)(at * o->frames) * o->size;
}

/* Returns how many rows of an output a position has, its padding included. */
static inline int64_t width_of(const Part *part, const Output *o, int64_t i) {
    return o->width == 1 ? 1 : part->at[i + 1] - part->at[i];
}

/* Returns how far after a position an output's window begins. */
static inline int64_t skip_of(const Part *part, const Output *o, int64_t i) {
    return o->window >= AFTER ? part->rows[STEPS][i] : 0;
}

/* Returns a column's row so far after a position. If there is none, the batch fails. */
static inline const char *row_at(Batch *batch, const Part *part, int64_t i, int64_t skip,
                                 int64_t column, size_t size) {
    const Extent *e = extent_near(batch->columns, part->extent[i], part->row[i] + skip);
    if (!e) batch->has_failed = 1;
    const Row row = e ? row_in(batch->columns, e, part->row[i] + skip) : part->first[i];
    return address(row, column, size);
}

/* Returns how far after a position a stack's frame lies, or ZERO if it is filled with zeros. */
#define ZERO INT64_MIN
static inline int64_t frame_at(const Part *part, const Output *o, int64_t i, int64_t t, int64_t f) {
    const int64_t skip = skip_of(part, o, i) + t - (o->frames - 1 - f);
    return skip >= -part->number[i] ? skip : o->zeros ? ZERO : -part->number[i];
}

/* Returns where the gap of a position's step t lies, or null if the store has no discounts. */
static inline const char *gap_at(Batch *batch, const Part *part, const Output *o, int64_t i,
                                 int64_t t) {
    return o->gaps < 0 ? NULL : row_at(batch, part, i, t, o->gaps, 8);
}
