/* The sum tree. layout.tree_levels says where its levels lie. */
#include "common.h"

enum { FAN = 8, MAX_LEVELS = 24, GROUP = 64 };

typedef struct {
    int depth;                 /* The root's level. The leaves are level 0. */
    double *sums[MAX_LEVELS];  /* Each node's sum. */
    double *least[MAX_LEVELS]; /* The least positive leaf under each node, or 0. */
    int64_t sizes[MAX_LEVELS];
} Tree;

static int open_tree(Tree *tree, Py_buffer *nodes, int64_t leaves) {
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
static inline void rebuild(const Tree *tree, int d, int64_t node) {
    const double *sums = tree->sums[d - 1] + node * FAN, *lows = tree->least[d - 1] + node * FAN;
    double sum = 0;
    uint64_t low = UINT64_MAX, bits[FAN];
    /* Positive doubles order as their bits do, and 0 - 1 wraps to the top. */
    memcpy(bits, lows, sizeof bits);
    for (int c = 0; c < FAN; c++) {
        sum += sums[c];
        low = bits[c] - 1 < low ? bits[c] - 1 : low;
    }
    low++;
    tree->sums[d][node] = sum;
    memcpy(&tree->least[d][node], &low, 8);
}

static int assign(Py_buffer *nodes, int64_t leaves, Py_buffer *where, Py_buffer *values) {
    Tree tree;
    int64_t n = count_of(where, 8), given = count_of(values, 8);
    if (n < 0 || given < 0 || open_tree(&tree, nodes, leaves) < 0) return -1;
    if (n != given) return fail("every leaf needs one value");
    const int64_t *at = where->buf;
    const double *value = values->buf;
    for (int64_t i = 0; i < n; i++) {
        if (at[i] < 0 || at[i] >= leaves) return fail("a leaf is outside the tree");
        PREFETCH(tree.sums[0] + at[i]);
    }
    for (int64_t i = 0; i < n; i++) tree.sums[0][at[i]] = value[i];
    for (int d = 1; d <= tree.depth; d++) {
        int64_t parents = tree.sizes[d - 1] / FAN;
        if (parents <= n)
            for (int64_t node = 0; node < parents; node++) rebuild(&tree, d, node);
        else
            for (int64_t i = 0; i < n; i++) rebuild(&tree, d, at[i] >> 3 * d);
    }
    return 0;
}

PyObject *rltask_assign(PyObject *self, PyObject *args) {
    (void)self;
    Py_buffer nodes, where, values;
    long long leaves;
    if (!PyArg_ParseTuple(args, "w*Ly*y*", &nodes, &leaves, &where, &values)) return NULL;
    int status = assign(&nodes, leaves, &where, &values);
    PyBuffer_Release(&nodes);
    PyBuffer_Release(&where);
    PyBuffer_Release(&values);
    return status < 0 ? NULL : Py_NewRef(Py_None);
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

static int descend(Py_buffer *nodes, int64_t leaves, Py_buffer *draws, int whole, Py_buffer *out) {
    Tree tree;
    int64_t n = count_of(draws, 8), room = count_of(out, 16);
    if (n < 0 || room < 0 || open_tree(&tree, nodes, leaves) < 0) return -1;
    if (n != room) return fail("the draw has the wrong size");
    const double *uniforms = draws->buf, total = tree.sums[tree.depth][0];
    if (!(total > 0) || (whole && total > 0x1p53)) return fail("there is nothing to draw");
    int64_t *found = out->buf;
    /* A group goes down one level at a time, so that its cache misses overlap. */
    for (int64_t start = 0; start < n; start += GROUP) {
        int64_t size = least(n - start, GROUP), node[GROUP] = {0};
        double target[GROUP];
        for (int64_t i = 0; i < size; i++) {
            double uniform = uniforms[start + i];
            if (!(uniform >= 0 && uniform < 1)) return fail("a uniform is outside [0, 1)");
            target[i] = uniform * total;
            if (whole) target[i] = (double)least((int64_t)target[i], (int64_t)total - 1);
        }
        for (int d = tree.depth - 1; d >= 0; d--)
            for (int64_t i = 0; i < size; i++) {
                if (node[i] * FAN >= tree.sizes[d]) return fail("the tree is not valid");
                node[i] = node[i] * FAN + choose(tree.sums[d] + node[i] * FAN, &target[i]);
                if (d) PREFETCH((const char *)((uintptr_t)tree.sums[d - 1] + (size_t)node[i] * 64));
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

PyObject *rltask_descend(PyObject *self, PyObject *args) {
    (void)self;
    Py_buffer nodes, uniforms, found;
    long long leaves;
    int whole;
    if (!PyArg_ParseTuple(args, "y*Ly*pw*", &nodes, &leaves, &uniforms, &whole, &found))
        return NULL;
    int status = descend(&nodes, leaves, &uniforms, whole, &found);
    PyBuffer_Release(&nodes);
    PyBuffer_Release(&uniforms);
    PyBuffer_Release(&found);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}
