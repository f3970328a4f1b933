/* An index with a sum tree, which turns random numbers into items. */
#pragma once
#include "positions.h"
#include "slots.h"
#include "tree.h"
#include <numpy/random/bitgen.h>

#define ODDS "rltask.odds"

enum { BY_ITEM, BY_TRAJECTORY, BY_MASS };

typedef struct {
    Index index; /* With no table. */
    int64_t length, shared_from;
    int by;
    Tree tree;
    Slots s; /* These two are for BY_MASS. */
    double alpha;
    PyObject *arrays;    /* Keeps all of those alive. */
    PyObject *generator; /* The last that was used, and its C interface. */
    bitgen_t *bits;
    PyObject *generators; /* Keeps those two alive. */
    /* BY_MASS, the last draw's first rows and their slots: mostly what the next update is for. */
    int64_t *recent_rows, *recent_slots;
    /* The guide, to the nodes of one level. */
    int64_t drawn; /* The items drawn since the tree changed. Whoever changes it sets this to 0. */
    int64_t room;  /* For so many nodes. */
    int level, shift;
    double total;
    uint16_t *buckets; /* By a random number's highest bits, a node that is not beyond its own. */
    double starts[];   /* The sum before each node, or NaN after the last that has any. */
} Odds;

/* One batch's draw. */
typedef struct { Draw draw; const Odds *odds; double beta; uint64_t seed; } Choice;

/* Reads (odds, table), and begins a draw from them. */
Odds *next_odds(Arguments *a, Draw *draw);

/* Reads (odds, table, generator, beta). Nothing has changed yet. */
Odds *next_choice(Arguments *a, Choice *choice);

static inline int is_empty(const Odds *odds) { return !(odds->tree.sums[odds->tree.depth][0] > 0); }

/* Gets ready to choose n items, and takes one number from the generator. */
void begin_choice(Odds *odds, Choice *choice, int64_t n);

/* Chooses a draw's n <= GROUP items from `start` on, on any thread. BY_MASS, the items are rows,
 * and it writes their weights. */
Fault choose_group(const Choice *choice, int64_t start, int64_t n, int64_t *restrict entries,
                   int64_t *restrict items, float *restrict weights);
