// Included ahead of upstream's template interpreter and its built-in functions.
#include <algorithm>
#include <cctype>
#include <cfloat>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <optional>
#include <stdexcept>

#include "../polling.h"
#include "jinja/runtime.h"
#include "jinja/utils.h"
#include "json.h"
#include "unicode.h"

static inline void lb_count_turn() { lb::count_turn(lb::poll_budget); }

#include "count_turns.h"
