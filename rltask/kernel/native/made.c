/* The outputs that the gather makes. Each has a loop for a width of 1, which vectorizes. */
#include "part.h"

/* Sets to zero what follows each position's rows. */
static inline void pad(const Part *part, const Output *o, const int32_t *rows, char *out) {
    for (int64_t i = 0; !part->are_full && i < part->n; i++) {
        const int64_t end = part->at[i] + rows[i], padding = part->at[i + 1] - end;
        if (padding)
            memset(out + (size_t)(end - part->at[0]) * o->size, 0, (size_t)padding * o->size);
    }
}

static void make_mask(const Part *part, const Output *o, float *restrict mask) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++) mask[i] = (float)rows[i];
        return;
    }
    for (int64_t t = 0; t < part->at[part->n] - part->at[0]; t++) mask[t] = 1;
    pad(part, o, rows, (char *)mask);
}

static void make_keys(const Part *part, const Output *o, int64_t *restrict keys) {
    const int32_t *rows = part->rows[o->window];
    const int64_t frames = o->frames, *at = part->at;
    if (frames == 1 && o->window < AFTER && o->width == 1) {
        memcpy(keys, part->row, (size_t)part->n * 8);
        for (int64_t i = 0; !part->have_steps && i < part->n; i++) keys[i] &= (int64_t)-rows[i];
    } else if (frames == 1 && o->window < AFTER) {
        for (int64_t i = 0; i < part->n; i++)
            for (int64_t t = 0; t < rows[i]; t++) keys[at[i] - at[0] + t] = part->row[i] + t;
        pad(part, o, rows, (char *)keys);
    } else {
        for (int64_t i = 0; i < part->n; i++)
            for (int64_t t = 0; t < width_of(part, o, i); t++)
                for (int64_t f = 0; f < frames; f++) {
                    const int64_t skip = t < rows[i] ? frame_at(part, o, i, t, f) : ZERO;
                    *keys++ = skip == ZERO ? 0 : part->row[i] + skip;
                }
    }
}

static inline void make_flags(const Part *part, const Output *o, char *restrict flags) {
    const int32_t *steps = part->rows[STEPS];
    const int32_t ending = o->kind == IS_TERMINATED ? TERMINATED : TRUNCATED;
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++)
            flags[i] = (part->ending[i] == ending) & (steps[i] > 0);
        return;
    }
    memset(flags, 0, (size_t)(part->at[part->n] - part->at[0]));
    for (int64_t i = 0; i < part->n; i++)
        if (part->ending[i] == ending && steps[i])
            flags[part->at[i] - part->at[0] + steps[i] - 1] = 1;
}

static void make_numbers(const Part *part, const Output *o, uint32_t *restrict numbers) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        for (int64_t i = 0; i < part->n; i++) numbers[i] = part->number[i] & -(rows[i] > 0);
        return;
    }
    for (int64_t i = 0; i < part->n; i++) {
        uint32_t *own = numbers + (part->at[i] - part->at[0]);
        for (int32_t t = 0; t < rows[i]; t++) own[t] = (uint32_t)part->number[i] + (uint32_t)t;
        for (int64_t t = INT32_MAX - part->number[i]; t < rows[i]; t++) own[t] = INT32_MAX;
    }
    pad(part, o, rows, (char *)numbers);
}

static void make_segments(const Batch *batch, const Part *part, const Output *o,
                          int32_t *restrict out) {
    const int32_t *rows = part->rows[o->window];
    if (o->width == 1) {
        memcpy(out, rows, (size_t)part->n * 4);
        return;
    }
    int64_t first = part->start; /* Of the positions in a row of the batch. */
    while (first && begin_of(batch, first) % (uint64_t)o->width) first--;
    for (int64_t i = 0; i < part->n; i++) {
        if (part->at[i] % o->width == 0) first = part->start + i;
        const int32_t number = (int32_t)(part->start + i - first + 1);
        for (int32_t t = 0; t < rows[i]; t++) out[part->at[i] - part->at[0] + t] = number;
    }
    pad(part, o, rows, (char *)out);
}

static void make_begins(const Part *part, const Output *o, char *flags) {
    for (int64_t i = 0; i < part->n; flags += width_of(part, o, i++)) {
        memset(flags, 0, (size_t)width_of(part, o, i));
        if (part->rows[o->window][i]) *flags = 1;
    }
}

static inline void make_discounts(Batch *batch, const Part *part, const Output *o,
                                  float *restrict discounts) {
    const int32_t *steps = part->rows[STEPS];
    const double gamma = batch->gamma;
    if (batch->plan->width == 1 && o->gaps < 0) {
        for (int64_t i = 0; i < part->n; i++)
            discounts[i] = (float)gamma * (float)(steps[i] & (part->ending[i] != TERMINATED));
        return;
    }
    for (int64_t i = 0; i < part->n; i++) {
        double discount = 1;
        for (int64_t t = 0; t < steps[i]; t++)
            discount *= factor_of(gamma, gap_at(batch, part, o, i, t));
        discounts[i] = steps[i] && part->ending[i] != TERMINATED ? (float)discount : 0;
    }
}

static void make_step_discounts(Batch *batch, const Part *part, const Output *o, float *discounts) {
    for (int64_t i = 0; i < part->n; i++)
        for (int64_t t = 0; t < width_of(part, o, i); t++)
            *discounts++ =
                t < part->rows[STEPS][i] ? (float)factor_of(1, gap_at(batch, part, o, i, t)) : 0;
}

void make_outputs(Batch *batch, const Part *part) {
    const Plan *plan = batch->plan;
    const int is_weighed = batch->choice && batch->choice->odds->by == BY_MASS;
    for (const Output *o = plan->outputs + plan->n_read; o < plan->outputs + plan->n_outputs; o++) {
        void *out = out_of(batch, part, o, 0);
        switch (o->kind == WEIGHT && !is_weighed ? MASK : o->kind) {
        case MASK: make_mask(part, o, out); break;
        case WEIGHT: memcpy(out, part->weights, (size_t)part->n * 4); break;
        case KEYS: make_keys(part, o, out); break;
        case COUNT: memcpy(out, part->rows[STEPS], (size_t)part->n * 4); break;
        case DISCOUNT: make_discounts(batch, part, o, out); break;
        case NUMBER: make_numbers(part, o, out); break;
        case STEP_DISCOUNT: make_step_discounts(batch, part, o, out); break;
        case SEGMENT: make_segments(batch, part, o, out); break;
        case BEGINS: make_begins(part, o, out); break;
        default: make_flags(part, o, out);
        }
    }
}
