/* One thread that helps with large batches. It sleeps between them. */
#pragma once
#include <stdint.h>

/* `thread` is 1 on the helper, and else 0. */
typedef void (*Chore)(void *work, int64_t part, int thread);

/* Does each part once: here from the first on, and on the helper, if that is free and wakes in
 * time, from the last back. So the stages of a draw mostly find their part in their own cache. */
void share(Chore chore, void *work, int64_t parts);

/* Waking takes as long as a small stage. So a call of several stages wakes the helper early, which
 * then looks out for work until `rest`, or for some tens of microseconds after each stage. */
void rouse(void);
void rest(void);

static inline void do_parts(Chore chore, void *work, int64_t parts, int is_shared) {
    if (is_shared) share(chore, work, parts);
    else for (int64_t part = 0; part < parts; part++) chore(work, part, 0);
}
