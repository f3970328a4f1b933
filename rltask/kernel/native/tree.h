/* The sum tree, for those who fill it or draw from it. Each returns 0, or -1 with an exception. */
#pragma once
#include "arguments.h"

int assign(const View *nodes, int64_t leaves, const View *where, const View *values);
int descend(const View *nodes, int64_t leaves, const View *draws, int whole, const View *out);
