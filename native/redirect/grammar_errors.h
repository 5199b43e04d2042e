// Included ahead of upstream's GBNF parser, which prints its errors to stderr.
// Sent to the log instead, they reach the caller's exception.
#include <cstdio>

#include "llama-impl.h"

#define fprintf(stream, ...) ((void) (stream), LLAMA_LOG_ERROR(__VA_ARGS__))
