/* The sum tree, for those who fill it or draw from it. An int is 0, or -1 with an exception. */
#pragma once
#include "arguments.h"

/* Items are drawn, and leaves are set, in groups of at most GROUP, which fit on the stack. */
enum { FAN = 8, MAX_LEVELS = 24, GROUP = 256 };

typedef struct {
    int depth;                 /* The root's level. The leaves are level 0. */
    double *sums[MAX_LEVELS];  /* Each node's sum. */
    double *least[MAX_LEVELS]; /* The least positive leaf under each node, or 0. */
    int64_t sizes[MAX_LEVELS];
} Tree;

int tree_from(Tree *tree, const View *nodes, int64_t leaves);

/* Sets a group of leaves, which the caller has checked. A repeated one takes its last value. */
void set_leaves(const Tree *tree, const int64_t *leaves, const double *values, int64_t n);

/* Takes a group from nodes of a level down to the leaves in which their targets lie. Each target
 * is relative to its node, before and after. */
int descend(const Tree *tree, int level, int64_t *node, double *target, int64_t n);
