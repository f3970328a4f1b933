/* One thread that helps with large copies. It sleeps when there are none. */
#pragma once
#include <stdint.h>

typedef void (*Chore)(void *work, int64_t part);

/* Does each part once, here or on the helper if that is free and wakes in time. */
void share(Chore chore, void *work, int64_t parts);
