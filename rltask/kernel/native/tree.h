/* The sum tree, for those who fill it or draw from it. */
#pragma once
#include "arguments.h"

/* Items are drawn, and leaves are set, in groups of at most GROUP, which fit in the first-level
 * cache. An update goes by STRETCHes of keys, which fit on the stack. */
enum { FAN = 8, MAX_LEVELS = 24, GROUP = 256, STRETCH = 4096 };

typedef struct {
    int depth;                 /* The root's level. The leaves are level 0. */
    double *sums[MAX_LEVELS];  /* Each node's sum. */
    double *least[MAX_LEVELS]; /* The least positive leaf under each node, or 0. */
    int64_t sizes[MAX_LEVELS];
} Tree;

/* Returns 0, or -1 with an exception. */
int tree_from(Tree *tree, const View *nodes, int64_t leaves);

/* Returns the lowest level that costs less to sum afresh than to follow so many leaves through. */
int top_for(const Tree *tree, int64_t leaves);

/* Asks memory for what `set_leaves` first reads. */
static inline void ask_for_leaf(const Tree *tree, int64_t leaf) {
    PREFETCH(tree->sums[0] + leaf);
    PREFETCH(tree->sums[1] + (leaf >> 3));
    PREFETCH(tree->least[1] + (leaf >> 3));
}

/* Raises values to a power, as the fallback's `power` does. */
void raise_all(const double *values, double exponent, double *powers, int64_t n);

/* Sets a group of leaves, which the caller has checked, and their nodes below the level `top`.
 * A repeated one takes its last value. After the last group, call `sum_from`. */
void set_leaves(const Tree *tree, int top, const int64_t *leaves, const double *values, int64_t n);
void sum_from(const Tree *tree, int top);

/* Takes a group from nodes of a level down to the leaves in which their targets lie. Each target
 * is relative to its node, before and after. */
Fault descend(const Tree *tree, int level, int64_t *node, double *target, int64_t n);
