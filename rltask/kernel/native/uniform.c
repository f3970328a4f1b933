/* A uniform draw: from random numbers to positions.
 *
 * A number stands for a unit of a sum tree's total, and the leaves are counts. A guide table finds
 * the unit's node on one level in constant time, and the tree does the rest. The sums are exact, so
 * every level gives the same item. The more has been drawn since the tree last changed, the lower
 * the level, so that making the guide never costs more than it saves.
 */
#include "positions.h"
#include "tree.h"

enum { SHARED_FROM = 1536 }; /* Fewer items are drawn before a second thread has woken. */

/* As it lies in its array. The buckets follow the starts: four of 16 bits for each node. */
typedef struct {
    int64_t drawn; /* The items drawn since the tree changed. Whoever changes it sets this to 0. */
    int64_t level, shift;
    int64_t starts[]; /* The first unit of each node of the level, and then the total. */
} Guide;

static inline uint16_t *buckets_of(Guide *guide, int64_t nodes) {
    return (uint16_t *)(guide->starts + nodes + 1);
}

/* Gives each bucket of 2 ** shift units the node that has its first. */
static int make_guide(Guide *guide, const Tree *tree, int level, int64_t total) {
    const int64_t nodes = tree->sizes[level];
    uint16_t *buckets = buckets_of(guide, nodes);
    int shift = 0;
    while ((total >> shift) + 2 > 4 * nodes) shift++;
    const int64_t n = (total >> shift) + 2, last = (INT64_C(1) << shift) - 1;
    memset(buckets, 0, (size_t)n * 2);
    guide->starts[0] = 0;
    for (int64_t node = 0, end = 0; node < nodes; node++) {
        const double sum = tree->sums[level][node];
        if (!(sum >= 0 && sum <= 0x1p53) || (end += (int64_t)sum) > total)
            return fail("the tree is not valid");
        guide->starts[node + 1] = end;
        buckets[(end + last) >> shift] = (uint16_t)(node + 1);
    }
    for (int64_t b = 0, node = 0; b < n; b++)
        buckets[b] = (uint16_t)(node = most(node, buckets[b]));
    guide->level = level;
    guide->shift = shift;
    return 0;
}

/* Returns the level to which the guide leads, after it has counted n more items, or -1. */
static int update_guide(const View *array, const Tree *tree, int64_t total, int64_t n) {
    const int64_t room = least((count_of(array, 8) - 4) / 2, UINT16_MAX);
    Guide *guide = array->buf;
    if (room < 1 || !is_row(guide->drawn)) return fail("the guide is not valid");
    const int64_t drawn = least(guide->drawn + n, 2 * room);
    int level = tree->depth;
    while (level && 2 * tree->sizes[level - 1] <= drawn) level--;
    if ((!guide->drawn || guide->level != level) && make_guide(guide, tree, level, total) < 0)
        return -1;
    if (guide->shift < 0 || guide->shift > 62 || total >> guide->shift >= 4 * tree->sizes[level])
        return fail("the guide is not valid");
    guide->drawn = drawn;
    return level;
}

/* Finds each unit's node, and makes the unit relative to that. */
static void follow_guide(Guide *guide, int64_t nodes, int64_t *node, int64_t *unit, int64_t n) {
    const uint16_t *buckets = buckets_of(guide, nodes);
    const int64_t *starts = guide->starts, shift = guide->shift;
    for (int64_t i = 0; i < n; i++) /* By itself, so that these waits for memory overlap. */
        PREFETCH(starts + (node[i] = least(buckets[unit[i] >> shift], nodes - 1)) + 1);
    for (int64_t i = 0; i < n; i++) {
        int64_t at = node[i];
        at += starts[at + 1] <= unit[i]; /* Without a branch, since one step is common. */
        while (at < nodes && starts[at + 1] <= unit[i]) at++;
        node[i] = at;
        unit[i] = (int64_t)((uint64_t)unit[i] - (uint64_t)starts[at]);
    }
}

/* Returns floor(uniform * n), or n - 1 if rounding makes that n. */
static inline int64_t below(double uniform, int64_t n) {
    return least((int64_t)(uniform * (double)n), n - 1);
}

typedef struct { Tree tree; Guide *guide; int64_t total; int level, by_trajectory; } Counts;

static Fault choose_group(Draw *draw, const void *odds, int64_t start, int64_t n,
                          double *uniforms) {
    const Counts *c = odds;
    const int64_t total = c->total, each = 1 + c->by_trajectory;
    int64_t entry[GROUP], item[GROUP];
    Fault fault = NULL;
    for (int64_t i = 0; i < n; i++) item[i] = below(uniforms[i * each], total);
    follow_guide(c->guide, c->tree.sizes[c->level], entry, item, n);
    if (c->level) {
        double target[GROUP];
        for (int64_t i = 0; i < n; i++) target[i] = (double)item[i];
        if ((fault = descend(&c->tree, c->level, entry, target, n))) return fault;
        for (int64_t i = 0; i < n; i++)
            item[i] = target[i] >= 0 && target[i] <= 0x1p53 ? (int64_t)target[i] : -1;
    }
    for (int64_t i = 0; c->by_trajectory && i < n; i++) {
        Span span;
        if ((fault = span_of(&draw->index, entry[i], &span))) return fault;
        item[i] = below(uniforms[2 * i + 1], span.count);
    }
    return place(draw, start, n, entry, item, 0);
}

FUNCTION(choose) {
    Arguments a = {args, n_args, 0};
    Draw draw = next_draw(&a);
    bitgen_t *bits = next_generator(&a);
    const View nodes = READ(&a);
    const int64_t leaves = next_integer(&a);
    const View guide = WRITTEN_TO(&a);
    Counts c;
    c.guide = guide.buf, c.by_trajectory = next_integer(&a) != 0;
    const int is_shared = next_integer(&a) > 1 && draw.n >= SHARED_FROM;
    if (a.has_failed || tree_from(&c.tree, &nodes, leaves) < 0) return NULL;
    const double sum = c.tree.sums[c.tree.depth][0];
    if (sum == 0) Py_RETURN_NONE;
    if (!(sum >= 1 && sum <= 0x1p53)) return none_unless_failed(fail("the tree is not valid"));
    c.total = (int64_t)sum;
    if ((c.level = update_guide(&guide, &c.tree, c.total, draw.n)) < 0) return NULL;
    return draw_all(&draw, bits, 1 + c.by_trajectory, choose_group, &c, is_shared);
}
