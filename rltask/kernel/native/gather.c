/* The gather: fills a batch part by part, from given positions or from ones that it draws. */
#include "helper.h"
#include "part.h"

/* A batch that two threads fill is cut into shares of about this size. */
#define SHARE_BYTES (64 * 1024)
/* Memory is asked for rows so far ahead: half of a first-level cache, or a quarter of a part. */
#define REACH_BYTES (16 * 1024)

/* Sets to zero what lies before the batch's first position. */
static void pad_start(const Batch *batch, const Part *part) {
    for (const Output *o = batch->plan->outputs, *end = o + batch->plan->n_outputs; o < end; o++) {
        char *out = batch->out + o->offset;
        memset(out, 0, (size_t)(out_of(batch, part, o, 0) - out));
    }
}

static void fill_share(void *whole, int64_t number, int Py_UNUSED(thread)) {
    Batch *batch = whole;
    const int64_t first = number * batch->share_size;
    const int64_t stop = least(first + batch->share_size, batch->n);
    Part part;
    for (int64_t at = first; at < stop; at += PART) {
        if (!take_part(batch, at, least(stop - at, PART), &part)) {
            batch->has_failed = 1;
            return;
        }
        ask_for_columns(batch, &part);
        if (!at && batch->plan->has_slices && part.at[0]) pad_start(batch, &part);
        make_outputs(batch, &part);
        copy_columns(batch, &part);
    }
}

/* A batch may have more positions than rows, unless an output has one value for each. */
static int check_columns(const Plan *plan, const Columns *c, int64_t n) {
    for (const Output *o = plan->outputs; o < plan->outputs + plan->n_outputs; o++) {
        if (n < plan->n || (n > plan->n && o->width == 1))
            return fail("the positions have the wrong size or alignment");
        if ((reads_column(o) &&
             (o->column >= c->n_columns || c->row_bytes[o->column] != (int64_t)o->size)) ||
            (o->gaps >= 0 && (o->gaps >= c->n_columns || c->row_bytes[o->gaps] != 8)))
            return fail("an output names no column");
    }
    return 0;
}

static int fill(Batch *batch, int is_shared) {
    const Plan *plan = batch->plan;
    if (!plan->n_outputs) return 0;
    const int64_t each = most(plan->size / batch->n, 1);
    batch->reach = least(most(REACH_BYTES / each, 1), PART / 4);
    batch->share_size = is_shared ? least(SHARE_BYTES / each + 1, 2 * PART) : batch->n;
    PyThreadState *thread = plan->size >= RELEASE_GIL_BYTES ? PyEval_SaveThread() : NULL;
    do_parts(fill_share, batch, (batch->n - 1) / batch->share_size + 1, is_shared);
    rest();
    if (thread) PyEval_RestoreThread(thread);
    return batch->has_failed ? fail("a slice is outside the columns or the batch") : 0;
}

/* Reads (plan, columns, gamma, spares), and returns the last. */
static inline PyObject *next_batch(Arguments *a, Batch *batch) {
    batch->plan = next_handle(a, PLAN);
    batch->columns = next_columns(a);
    batch->gamma = next_number(a);
    return next_of_type(a, &PyList_Type);
}

FUNCTION(gather) {
    Arguments a = {args, n_args, 0};
    Batch batch = {0};
    const View positions = READ(&a);
    PyObject *spares = next_batch(&a, &batch);
    batch.positions = positions.buf;
    batch.n = a.has_failed ? -1 : count_of(&positions, sizeof(Position));
    if (batch.n < 0 || check_columns(batch.plan, batch.columns, batch.n) < 0) return NULL;
    PyObject *pair = pair_for(batch.plan, spares);
    if (!pair) return NULL;
    batch.out = bytes_of(pair);
    return batch_of(pair, fill(&batch, batch.plan->is_shared));
}

FUNCTION(draw) {
    Arguments a = {args, n_args, 0};
    Choice choice;
    Batch batch = {.choice = &choice};
    Odds *odds = next_choice(&a, &choice);
    PyObject *spares = next_batch(&a, &batch);
    if (a.has_failed || check_columns(batch.plan, batch.columns, batch.n = batch.plan->n) < 0)
        return NULL;
    if (odds->length != batch.plan->width || odds->index.rule.burn_in)
        return none_unless_failed(fail("the draw has the wrong size"));
    if (is_empty(odds)) Py_RETURN_NONE;
    PyObject *pair = pair_for(batch.plan, spares);
    if (!pair) return NULL;
    const int is_shared = batch.plan->is_shared || batch.n >= odds->shared_from;
    if (is_shared) rouse();
    batch.out = bytes_of(pair);
    begin_choice(odds, &choice, batch.n);
    return batch_of(pair, fill(&batch, is_shared));
}
