/* The sum tree. layout.tree_levels says where its levels lie. */
#include "tree.h"
#ifdef WITH_AVX2
#include <immintrin.h>
#endif

int tree_from(Tree *tree, const View *nodes, int64_t leaves) {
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
    double halves[2]; /* In pairs, so that the additions need not wait for each other. */
    for (int c = 0; c < 2; c++)
        halves[c] = (children[c] + children[c + 2]) + (children[c + 4] + children[c + 6]);
    tree->sums[d][node] = halves[0] + halves[1];
}

/* Positive doubles order as their bits do, and 0 - 1 wraps to the top. */
static inline uint64_t rank_of(const double *value) {
    uint64_t bits;
    memcpy(&bits, value, 8);
    return bits - 1;
}

/* Returns whether the node's least leaf has changed. */
static inline int find_least(const Tree *tree, int64_t d, int64_t node) {
    const uint64_t before = rank_of(tree->least[d] + node);
    uint64_t low = UINT64_MAX;
    for (int c = 0; c < FAN; c++) {
        const uint64_t own = rank_of(tree->least[d - 1] + node * FAN + c);
        low = own < low ? own : low;
    }
    memcpy(tree->least[d] + node, &(uint64_t){low + 1}, 8);
    return low != before;
}

/* Writes some nodes' parents, each once if they are in order. Returns how many. */
static inline int64_t go_up(const int64_t *nodes, int64_t n, int64_t *to) {
    int64_t parents = 0;
    for (int64_t i = 0, before = -1; i < n; i++) {
        const int64_t parent = to[parents] = nodes[i] >> 3;
        parents += parent != before;
        before = parent;
    }
    return parents;
}

int top_for(const Tree *tree, int64_t leaves) {
    int top = tree->depth + 1;
    while (top > 1 && 2 * (tree->sizes[top - 2] / FAN) <= leaves) top--;
    return top;
}

void set_leaves(const Tree *tree, int top, const int64_t *leaves, const double *values, int64_t n) {
    int64_t nodes[GROUP], changed[GROUP], left = 0;
    double *const masses = tree->sums[0];
    const double *above = tree->sums[least(2, tree->depth)];
    const double *lows = tree->least[least(2, tree->depth)];
    if (top == 1) {
        for (int64_t i = 0; i < n; i++) masses[leaves[i]] = values[i];
        return;
    }
    for (int64_t i = 0; i < n; i++) {
        const int64_t leaf = nodes[i] = leaves[i];
        PREFETCH(above + (leaf >> 6));
        PREFETCH(lows + (leaf >> 6));
        const uint64_t low = rank_of(tree->least[1] + (changed[left] = leaf >> 3));
        left += (rank_of(values + i) < low) | (rank_of(masses + leaf) == low);
        masses[leaf] = values[i];
    }
    /* If they lie side by side, it pays to look for repeats. */
    const int is_sorted = n > 2 && (leaves[0] + 1 == leaves[1] || leaves[1] + 1 == leaves[2]);
    for (int d = 1; d < top; d++) {
        int64_t kept = 0; /* The least is followed for as long as it changes: seldom far. */
        int64_t lower[GROUP]; /* In place, each turn would wait for the one before. */
        for (int64_t i = 0; i < left; i++) kept += find_least(tree, d, lower[kept] = changed[i]);
        left = go_up(lower, kept, changed);
        if (is_sorted) n = go_up(nodes, n, nodes);
        for (int64_t i = 0, shift = is_sorted ? 0 : 3 * d; i < n; i++)
            sum_up(tree, d, nodes[i] >> shift);
    }
}

void sum_from(const Tree *tree, int top) {
    for (int d = top; d <= tree->depth; d++)
        for (int64_t node = 0, n = tree->sizes[d - 1] / FAN; node < n; node++) {
            sum_up(tree, d, node);
            find_least(tree, d, node);
        }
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

/* Takes a group of targets one level down. It sums as `choose` does, so gives the same. */
static void choose_each(const double *level, const double *below, int64_t *node, double *target,
                        int64_t n) {
    for (int64_t i = 0; i < n; i++) {
        node[i] = node[i] * FAN + choose(level + node[i] * FAN, &target[i]);
        if (below) PREFETCH((const char *)((uintptr_t)below + (size_t)node[i] * 64));
    }
}

#ifdef WITH_AVX2
/* The same, four at a time. */
WITH_AVX2 static void choose_fours(const double *level, const double *below, int64_t *node,
                                   double *target, int64_t n) {
    for (; n >= 4; n -= 4, node += 4, target += 4) {
        const double *rows[] = {level + node[0] * FAN, level + node[1] * FAN, level + node[2] * FAN,
                                level + node[3] * FAN};
        const __m256d wanted = _mm256_loadu_pd(target);
        __m256d sum = _mm256_setzero_pd(), before = sum, is_passed = sum;
        __m256i chosen = _mm256_slli_epi64(_mm256_loadu_si256((const __m256i *)node), 3);
        for (int c = 0; c < FAN; c += 2) {
            const __m256d even = _mm256_loadu2_m128d(rows[2] + c, rows[0] + c);
            const __m256d odd = _mm256_loadu2_m128d(rows[3] + c, rows[1] + c);
            const __m256d children[] = {_mm256_unpacklo_pd(even, odd),
                                        _mm256_unpackhi_pd(even, odd)};
            for (int k = 0; k < 2; k++) {
                sum = _mm256_add_pd(sum, children[k]);
                is_passed = _mm256_cmp_pd(sum, wanted, _CMP_LE_OQ);
                before = _mm256_blendv_pd(before, sum, is_passed);
                chosen = _mm256_sub_epi64(chosen, _mm256_castpd_si256(is_passed));
            }
        }
        _mm256_storeu_si256((__m256i *)node, chosen);
        _mm256_storeu_pd(target, _mm256_sub_pd(wanted, before));
        if (_mm256_movemask_pd(is_passed)) { /* Rounding has carried one past every child. */
            for (int i = 0; i < 4; i++) node[i] = (rows[i] - level) / FAN;
            _mm256_storeu_pd(target, wanted);
            choose_each(level, NULL, node, target, 4);
        }
        for (int i = 0; below && i < 4; i++)
            PREFETCH((const char *)((uintptr_t)below + (size_t)node[i] * 64));
    }
    choose_each(level, below, node, target, n);
}
#endif

/* A group goes down one level at a time, so that its cache misses overlap. */
Fault descend(const Tree *tree, int level, int64_t *node, double *target, int64_t n) {
    for (int d = level - 1; d >= 0; d--) {
        int64_t slack = 0; /* Negative if any node is beyond the level. */
        for (int64_t i = 0, last = tree->sizes[d] / FAN - 1; i < n; i++) slack |= last - node[i];
        if (slack < 0) return "the tree is not valid";
        const double *below = d ? tree->sums[d - 1] : NULL;
        BEST(choose_each, choose_fours)(tree->sums[d], below, node, target, n);
    }
    return NULL;
}
