// Included ahead of upstream's schema reader and converter.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <limits>
#include <map>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <unordered_map>
#include <unordered_set>

#include "../polling.h"
#include "common.h"
#include "json-schema-to-grammar.h"
#include "log.h"
#include "trie.h"
#include "unicode.h"

// It prints to stderr when it drops a keyword.
#define fprintf(stream, ...) LOG_WRN(__VA_ARGS__)

static inline void lb_count_turn() { lb::count_turn(lb::poll_budget); }

#include "count_turns.h"
