/* One write, as writing.c plans it and scatter.c copies it. */
#pragma once
#include "tables.h"
#include "values.h"

/* What one environment does at one time, as bits beside those of its ENDING. */
enum { STEPS = 4, BEGINS = 8, RESTARTS = 16, CLOSES = 32 };

/* A lane's share of a write. */
typedef struct {
    Lane *lane;
    int64_t rows, is_open; /* The rows that it takes, and whether it has an episode after those. */
    const Extent *extent;  /* Of the row that it has come to. */
    Entry *entry;          /* That its last step went to. */
} Share;

typedef struct {
    Tables tables;
    Values *values, *resets; /* The second has only observations, and may be null. */
    Source rewards, terminated, truncated, mask;
    const int64_t *own;
    double *totals, largest_reward;
    int64_t mode, n, times, is_float32, has_mask, is_mixed;
    Lead lead;
    Share *shares;
    char *deeds; /* [times][n], as every value is. */
    int64_t culprit, steps, endings;
    PyObject *detail;
} Write;

static inline double reward_of(const Write *w, int64_t at) {
    const void *rewards = w->rewards.rows;
    return w->is_float32 ? ((const float *)rewards)[at] : ((const double *)rewards)[at];
}

/* Copies the values to their rows, which nothing reads yet. Returns 0 or -1. */
int scatter(const Write *w);
