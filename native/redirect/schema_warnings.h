// Included ahead of upstream's schema converter, which prints to stderr when it drops a keyword.
// Sent to the log instead, the warning lets us refuse the schema.
#include <cstdio>

#include "log.h"

#define fprintf(stream, ...) LOG_ERR(__VA_ARGS__)
