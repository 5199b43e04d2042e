// What the shim shares with the upstream files whose loops it counts. See budget.h.
#pragma once

#include "llama.h"

// Defined in redirect/grammar.h, and so exported by the llama library.
LLAMA_API void llama_grammar_set_poll(void (*poll)());

namespace lb {

// Throws if the budget that this thread runs under is spent.
void poll_budget();

static inline void count_turn(void (*poll)()) {
    static thread_local unsigned turns = 0;
    if (++turns % 64 == 0) {
        poll();
    }
}

} // namespace lb
