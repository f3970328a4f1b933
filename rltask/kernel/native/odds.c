/* A random draw: from one number of the generator to any part of a batch's items.
 *
 * An item's own number is a hash of that one and of its index, and stands for a point within the
 * tree's total. A guide table finds the point's node on one level in constant time, and the tree
 * does the rest. The more is drawn, the lower the level, so that making the guide never costs more
 * than it saves. Counts are exact and give the same item from every level, so their guide is kept
 * until the tree changes. Masses round, so their level follows from the size of the draw alone.
 */
#include "odds.h"
#include "helper.h"
#include <math.h>

/* Fewer items are drawn before a second thread has woken. */
enum { COUNTS_SHARED_FROM = 1536 };

static void destroy(PyObject *capsule) {
    Odds *odds = PyCapsule_GetPointer(capsule, ODDS);
    Py_XDECREF(odds->arrays);
    Py_XDECREF(odds->generators);
    free(odds);
}

FUNCTION(odds) {
    Arguments a = {args, n_args, 0};
    Odds own = {.index = next_index(&a), .alpha = 1};
    own.length = next_integer(&a);
    const View nodes = WRITTEN_TO(&a);
    const int64_t leaves = next_integer(&a), by = next_integer(&a), threads = next_integer(&a);
    if (by == BY_MASS) own.s = next_slots(&a), own.alpha = next_number(&a);
    if (a.has_failed || tree_from(&own.tree, &nodes, leaves) < 0) return NULL;
    if (own.length < 1 || by < BY_ITEM || by > BY_MASS ||
        (by == BY_MASS && (!own.index.spans || own.s.n_slots > leaves)))
        return none_unless_failed(fail("a size does not match"));
    own.by = (int)by, own.room = least(own.tree.sizes[0], UINT16_MAX);
    own.shared_from = by == BY_MASS ? shared_from(&own.s) : COUNTS_SHARED_FROM;
    if (threads < 2) own.shared_from = INT64_MAX;
    const int64_t recent = by == BY_MASS ? STRETCH : 0;
    Odds *odds = malloc(sizeof(Odds) + (size_t)(own.room + 1 + recent) * 16);
    if (!odds) return PyErr_NoMemory();
    *odds = own;
    odds->buckets = (uint16_t *)(odds->starts + own.room + 1); /* Four for each node. */
    odds->recent_rows = (int64_t *)(odds->buckets + 4 * (own.room + 1));
    odds->recent_slots = odds->recent_rows + recent;
    for (int64_t i = 0; i < recent; i++) odds->recent_rows[i] = 0, odds->recent_slots[i] = -1;
    PyObject *capsule = PyCapsule_New(odds, ODDS, destroy);
    if (!capsule) free(odds);
    else if (!(odds->arrays = PyTuple_New(n_args))) Py_CLEAR(capsule);
    for (Py_ssize_t i = 0; capsule && i < n_args; i++)
        PyTuple_SetItem(odds->arrays, i, Py_NewRef(args[i]));
    return capsule;
}

Odds *next_odds(Arguments *a, Draw *draw) {
    Odds *odds = next_handle(a, ODDS);
    if (!odds) return NULL;
    *draw = (Draw){.index = odds->index, .length = odds->length, .shortest = INT64_MAX};
    next_table(a, &draw->index);
    if (!a->has_failed && odds->by != BY_MASS && draw->index.entries > odds->tree.sizes[0])
        a->has_failed = fail("a size does not match");
    return odds;
}

Odds *next_choice(Arguments *a, Choice *choice) {
    Odds *odds = next_odds(a, &choice->draw);
    PyObject *generator = next_object(a);
    choice->odds = odds, choice->beta = next_number(a);
    if (a->has_failed || generator == odds->generator) return odds;
    PyObject *own = PyObject_GetAttrString(generator, "bit_generator");
    PyObject *capsule = own ? PyObject_GetAttrString(own, "capsule") : NULL;
    bitgen_t *bits = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    PyObject *both = bits ? PyTuple_Pack(2, generator, own) : NULL, *before = odds->generators;
    Py_XDECREF(capsule);
    Py_XDECREF(own);
    if ((a->has_failed = !both)) return NULL;
    odds->generators = both, odds->generator = generator, odds->bits = bits;
    Py_XDECREF(before);
    return odds;
}

static void make_guide(Odds *odds, int level) {
    const int64_t nodes = odds->tree.sizes[level];
    const double *sums = odds->tree.sums[level];
    double *starts = odds->starts, total = 0;
    int64_t used = 0, n = 2;
    for (int64_t node = 0; node < nodes; total += sums[node++]) {
        starts[node] = total;
        used = sums[node] > 0 ? node : used;
    }
    starts[++used] = NAN; /* No point passes it. */
    for (odds->shift = 63; n < 2 * used; odds->shift--) n *= 2;
    uint16_t *buckets = odds->buckets;
    memset(buckets, 0, (size_t)(n + 2) * 2);
    for (int64_t node = 1; node < used; node++) { /* A bucket too late does no harm. */
        const double share = starts[node] / total;
        if (share >= 0 && share <= 1) buckets[(int64_t)(share * (double)n) + 1] = (uint16_t)node;
    }
    for (int64_t b = 0, node = 0; b < n; b++)
        buckets[b] = (uint16_t)(node = most(node, buckets[b]));
    odds->level = level, odds->total = total;
}

void begin_choice(Odds *odds, Choice *choice, int64_t n) {
    const Tree *tree = &odds->tree;
    const int64_t before = odds->by == BY_MASS ? 0 : odds->drawn;
    odds->drawn = least(before + n, 2 * odds->room);
    int level = tree->depth;
    while (level && 2 * tree->sizes[level - 1] <= odds->drawn) level--;
    if (!before || level != odds->level) make_guide(odds, level);
    choice->seed = odds->bits->next_uint64(odds->bits->state);
}

/* Finds each item's node on the guide's level, and its point relative to that. */
static inline void follow_guide(const Odds *odds, uint64_t seed, int64_t start, int64_t n,
                                int64_t *restrict node, double *restrict point) {
    const uint64_t step = UINT64_C(0x9E3779B97F4A7C15); /* The hash is SplitMix64. */
    const uint16_t *buckets = odds->buckets;
    const double *starts = odds->starts, total = odds->total;
    const int shift = odds->shift;
    seed += (uint64_t)start * step;
    for (int64_t i = 0; i < n; i++) { /* By itself, so that these waits for memory overlap. */
        uint64_t x = seed += step;
        x = (x ^ x >> 30) * UINT64_C(0xBF58476D1CE4E5B9);
        x = (x ^ x >> 27) * UINT64_C(0x94D049BB133111EB);
        x ^= x >> 31;
        point[i] = (double)(int64_t)(x >> 11) * 0x1p-53 * total;
        PREFETCH(starts + (node[i] = buckets[x >> shift]) + 1);
    }
    for (int64_t i = 0; i < n; i++) { /* One step is common, so that has no branch. */
        int64_t at = node[i];
        for (at += starts[at + 1] <= point[i]; starts[at + 1] <= point[i];) at++;
        node[i] = at;
        point[i] -= starts[at];
    }
}

/* Turns leaves into the entries and rows of their slots, and weighs them. */
static inline Fault take_slots(const Choice *choice, int64_t start, int64_t n,
                               int64_t *restrict entries, int64_t *restrict rows,
                               float *restrict weights) {
    const Slots s = choice->odds->s;
    const Tree *tree = &choice->odds->tree;
    const double *masses = tree->sums[0], lowest = tree->least[tree->depth][0];
    double ratios[GROUP], powers[GROUP];
    for (int64_t i = 0; i < n; i++) {
        if (entries[i] >= s.n_slots) return "the tree is not valid";
        PREFETCH(s.slots + entries[i]);
        PREFETCH(s.pages + (entries[i] >> s.bits));
        ratios[i] = masses[entries[i]];
    }
    for (int64_t i = 0; i < n; i++) {
        const double ratio = lowest / ratios[i];
        ratios[i] = ratio > DBL_MIN ? ratio : DBL_MIN;
    }
    raise_all(ratios, choice->beta, powers, n);
    for (int64_t i = 0; i < n; i++) weights[i] = (float)powers[i];
    const int is_kept = start + n <= STRETCH;
    if (is_kept) memcpy(choice->odds->recent_slots + start, entries, (size_t)n * 8);
    for (int64_t i = 0; i < n; i++) {
        rows[i] = row_of(&s, entries[i]);
        ask_for_entry(&choice->draw.index, entries[i] = s.slots[entries[i]].owner);
    }
    if (is_kept) memcpy(choice->odds->recent_rows + start, rows, (size_t)n * 8);
    return NULL;
}

Fault choose_group(const Choice *choice, int64_t start, int64_t n, int64_t *restrict entries,
                   int64_t *restrict items, float *restrict weights) {
    const Odds *odds = choice->odds;
    const Index index = choice->draw.index;
    double points[GROUP];
    follow_guide(odds, choice->seed, start, n, entries, points);
    Fault fault = descend(&odds->tree, odds->level, entries, points, n);
    if (fault) return fault;
    if (odds->by == BY_MASS) return take_slots(choice, start, n, entries, items, weights);
    for (int64_t i = 0; i < n; i++) {
        ask_for_entry(&index, entries[i]);
        items[i] = (int64_t)points[i];
    }
    for (int64_t i = 0; odds->by == BY_TRAJECTORY && i < n; i++) { /* The point lies within 1. */
        Span span;
        if ((fault = span_of(&index, entries[i], &span))) return fault;
        items[i] = (int64_t)(points[i] * (double)span.count);
    }
    return NULL;
}

/* A draw into positions. Each thread has a copy of the choice, for what it has placed. */
typedef struct {
    Choice choices[2];
    Position *positions;
    float *weights;
    int64_t n, part_size;
} Placing;

static void place_part(void *whole, int64_t part, int thread) {
    Placing *p = whole;
    Choice *choice = p->choices + thread;
    const int64_t start = part * p->part_size, n = least(p->n - start, p->part_size);
    const int are_rows = choice->odds->by == BY_MASS;
    int64_t entries[GROUP], items[GROUP];
    Fault fault = choose_group(choice, start, n, entries, items, are_rows ? p->weights + start : 0);
    if (fault || (fault = place(&choice->draw, p->positions + start, n, entries, items, are_rows)))
        choice->draw.fault = fault;
}

FUNCTION(choose) {
    Arguments a = {args, n_args, 0};
    Placing p;
    Odds *odds = next_choice(&a, p.choices);
    const View positions = WRITTEN_TO(&a);
    const View weights = odds && odds->by == BY_MASS ? WRITTEN_TO(&a) : (View){NULL, 0};
    if (a.has_failed) return NULL;
    p.positions = positions.buf, p.weights = weights.buf;
    if ((p.n = count_of(&positions, sizeof(Position))) < 1 || (uintptr_t)p.weights % 4 ||
        (odds->by == BY_MASS && weights.len != 4 * p.n))
        return none_unless_failed(fail("the draw has the wrong size"));
    if (is_empty(odds)) Py_RETURN_NONE;
    const int is_shared = p.n >= odds->shared_from;
    if (is_shared) rouse();
    begin_choice(odds, p.choices, p.n);
    p.choices[1] = p.choices[0], p.part_size = GROUP >> is_shared;
    do_parts(place_part, &p, (p.n - 1) / p.part_size + 1, is_shared);
    Draw *own = &p.choices[0].draw, *other = &p.choices[1].draw;
    own->shortest = least(own->shortest, other->shortest);
    own->longest = most(own->longest, other->longest);
    own->is_stale |= other->is_stale;
    own->fault = own->fault ? own->fault : other->fault;
    return placed(own);
}
