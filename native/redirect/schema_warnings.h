// Included ahead of upstream's schema converter, which prints to stderr when it drops a keyword.
#include <cstdio>

#include "log.h"

#define fprintf(stream, ...) LOG_WRN(__VA_ARGS__)
