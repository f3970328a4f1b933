/* The sum tree. layout.tree_levels says where its levels lie. */
#include "tree.h"
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { FAN = 8, MAX_LEVELS = 24, GROUP = 256 };

typedef struct {
    int depth;                 /* The root's level. The leaves are level 0. */
    double *sums[MAX_LEVELS];  /* Each node's sum. */
    double *least[MAX_LEVELS]; /* The least positive leaf under each node, or 0. */
    int64_t sizes[MAX_LEVELS];
} Tree;

static int open_tree(Tree *tree, const View *nodes, int64_t leaves) {
    int64_t room = count_of(nodes, 8), total = 1, size = leaves;
    if (room < 0) return -1;
    if (leaves < 1 || leaves > room) return fail("the tree has the wrong size");
    tree->depth = 0;
    do {
        size = (size + FAN - 1) / FAN;
        total += tree->sizes[tree->depth++] = size * FAN;
    } while (size > 1);
    tree->sizes[tree->depth] = 1;
    int64_t inner = total - tree->sizes[0];
    if (total + inner != room) return fail("the tree has the wrong size");
    double *level = nodes->buf;
    for (int d = 0; d <= tree->depth; level += tree->sizes[d++]) {
        tree->sums[d] = level;
        tree->least[d] = d ? level + inner : level;
    }
    return 0;
}

/* From the children, never by a difference, so that rounding errors do not add up. */
static inline void sum_up(const Tree *tree, int d, int64_t node) {
    const double *children = tree->sums[d - 1] + node * FAN;
    double sum = children[0];
    for (int c = 1; c < FAN; c++) sum += children[c];
    tree->sums[d][node] = sum;
}

/* Returns whether the node's least leaf has changed. */
static inline int find_least(const Tree *tree, int d, int64_t node) {
    /* Positive doubles order as their bits do, and 0 - 1 wraps to the top. */
    uint64_t low = UINT64_MAX, bits, before;
    for (int c = 0; c < FAN; c++) {
        memcpy(&bits, &tree->least[d - 1][node * FAN + c], 8);
        low = bits - 1 < low ? bits - 1 : low;
    }
    low++;
    memcpy(&before, &tree->least[d][node], 8);
    memcpy(&tree->least[d][node], &low, 8);
    return low != before;
}

/* Goes up from some leaves for as long as the least changes, which is seldom far. */
static void follow_least(const Tree *tree, const int64_t *leaves, int64_t n) {
    int64_t nodes[GROUP];
    memcpy(nodes, leaves, (size_t)n * 8);
    for (int d = 1; d <= tree->depth; d++) {
        int64_t changed = 0;
        for (int64_t i = 0; i < n; i++) {
            const int64_t node = nodes[changed] = nodes[i] >> 3;
            changed += find_least(tree, d, node);
        }
        n = changed;
    }
}

int assign(const View *nodes, int64_t leaves, const View *where, const View *values) {
    Tree tree;
    int64_t n = count_of(where, 8), given = count_of(values, 8);
    if (n < 0 || given < 0 || open_tree(&tree, nodes, leaves) < 0) return -1;
    if (n != given) return fail("every leaf needs one value");
    const int64_t *at = where->buf;
    const double *value = values->buf;
    for (int64_t i = 0; i < n; i++) {
        if (at[i] < 0 || at[i] >= leaves) return fail("a leaf is outside the tree");
        PREFETCH(tree.sums[0] + at[i]);
        PREFETCH(tree.sums[1] + at[i] / FAN);
        PREFETCH(tree.least[1] + at[i] / FAN);
    }
    for (int64_t i = 0; i < n; i++) tree.sums[0][at[i]] = value[i];
    for (int64_t i = 0; i < n; i += GROUP) follow_least(&tree, at + i, least(n - i, GROUP));
    for (int d = 1; d <= tree.depth; d++) {
        int64_t parents = tree.sizes[d - 1] / FAN;
        if (parents <= n)
            for (int64_t node = 0; node < parents; node++) sum_up(&tree, d, node);
        else
            for (int64_t i = 0; i < n; i++) sum_up(&tree, d, at[i] >> 3 * d);
    }
    return 0;
}

FUNCTION(assign) {
    Arguments a = {args, n_args, 0};
    View nodes = WRITTEN_TO(&a);
    const int64_t leaves = next_integer(&a);
    View where = READ(&a), values = READ(&a);
    return none_unless_failed(a.has_failed ? -1 : assign(&nodes, leaves, &where, &values));
}

/* Returns the child in which the target lies, and makes the target relative to it. */
static inline int choose(const double *children, double *target) {
    double before[FAN + 1] = {0};
    int chosen = 0;
    for (int c = 0; c < FAN; c++) {
        before[c + 1] = before[c] + children[c];
        chosen += before[c + 1] <= *target;
    }
    if (chosen < FAN) {
        *target -= before[chosen];
        return chosen;
    }
    for (chosen = FAN - 1; chosen && !(children[chosen] > 0);) chosen--;
    *target = children[chosen];
    return chosen;
}

/* Takes two targets one level down. It sums as `choose` does, so gives the same. */
static inline void choose_two(const double *level, int64_t node[2], double target[2]) {
    const double *a = level + node[0] * FAN, *b = level + node[1] * FAN;
#ifdef __SSE2__
    const __m128d wanted = _mm_loadu_pd(target);
    __m128d sum = _mm_setzero_pd(), before = sum, is_passed = sum;
    __m128i chosen = _mm_slli_epi64(_mm_loadu_si128((const __m128i *)node), 3);
    for (int c = 0; c < FAN; c++) {
        sum = _mm_add_pd(sum, _mm_set_pd(b[c], a[c]));
        is_passed = _mm_cmple_pd(sum, wanted);
        before = _mm_max_pd(before, _mm_and_pd(is_passed, sum));
        chosen = _mm_sub_epi64(chosen, _mm_castpd_si128(is_passed));
    }
    if (!_mm_movemask_pd(is_passed)) {
        _mm_storeu_si128((__m128i *)node, chosen);
        _mm_storeu_pd(target, _mm_sub_pd(wanted, before));
        return;
    }
#endif
    node[0] = node[0] * FAN + choose(a, &target[0]);
    node[1] = node[1] * FAN + choose(b, &target[1]);
}

int descend(const View *nodes, int64_t leaves, const View *draws, int whole, const View *out) {
    Tree tree;
    int64_t n = count_of(draws, 8), room = count_of(out, 16);
    if (n < 0 || room < 0 || open_tree(&tree, nodes, leaves) < 0) return -1;
    if (n != room) return fail("the draw has the wrong size");
    const double *uniforms = draws->buf, total = tree.sums[tree.depth][0];
    if (!(total > 0) || (whole && total > 0x1p53)) return fail("there is nothing to draw");
    int64_t *found = out->buf;
    /* A group goes down one level at a time, so that its cache misses overlap. */
    for (int64_t start = 0; start < n; start += GROUP) {
        int64_t size = least(n - start, GROUP), node[GROUP];
        memset(node, 0, (size_t)(size + size % 2) * 8);
        double target[GROUP + 1];
        for (int64_t i = 0; i < size; i++) {
            double uniform = uniforms[start + i];
            if (!(uniform >= 0 && uniform < 1)) return fail("a uniform is outside [0, 1)");
            target[i] = uniform * total;
            if (whole) target[i] = (double)least((int64_t)target[i], (int64_t)total - 1);
        }
        target[size] = 0; /* For an odd size. */
        for (int d = tree.depth - 1; d >= 0; d--)
            for (int64_t i = 0; i < size; i += 2) {
                if (most(node[i], node[i + 1]) * FAN >= tree.sizes[d])
                    return fail("the tree is not valid");
                choose_two(tree.sums[d], node + i, target + i);
                for (int j = 0; d && j < 2; j++)
                    PREFETCH(
                        (const char *)((uintptr_t)tree.sums[d - 1] + (size_t)node[i + j] * 64));
            }
        for (int64_t i = 0; i < size; i++) {
            if (node[i] >= leaves) return fail("the tree is not valid");
            found[start + i] = node[i];
            found[n + start + i] =
                whole && target[i] >= 0 && target[i] <= 0x1p53 ? (int64_t)target[i] : 0;
        }
    }
    return 0;
}

FUNCTION(descend) {
    Arguments a = {args, n_args, 0};
    View nodes = READ(&a);
    const int64_t leaves = next_integer(&a);
    View uniforms = READ(&a);
    const int whole = next_integer(&a) != 0;
    View found = WRITTEN_TO(&a);
    return none_unless_failed(a.has_failed ? -1
                                           : descend(&nodes, leaves, &uniforms, whole, &found));
}
