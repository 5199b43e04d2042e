// Included ahead of upstream's GBNF engine.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <iterator>
#include <limits>
#include <numeric>
#include <set>
#include <stdexcept>

#include "../polling.h"
#include "llama-grammar.h"
#include "llama-impl.h"
#include "llama-sampler.h"
#include "llama-vocab.h"

// It prints its errors to stderr. Sent to the log instead, they reach the caller's exception.
#define fprintf(stream, ...) ((void) (stream), LLAMA_LOG_ERROR(__VA_ARGS__))

// This file is in another library than the shim, which therefore hands its function over.
static void (*lb_poll)() = [] {};

void llama_grammar_set_poll(void (*poll)()) { lb_poll = poll; }

static inline void lb_count_turn() { lb::count_turn(lb_poll); }

// Trigger patterns backtrack inside std::regex, where only the text's iterator can count turns.
struct lb_counting_iterator {
    using iterator_category = std::bidirectional_iterator_tag;
    using value_type        = char;
    using difference_type   = std::ptrdiff_t;
    using pointer           = const char *;
    using reference         = const char &;

    const char * at = nullptr;

    reference              operator*() const { return *at; }
    lb_counting_iterator & operator++() { ++at; return *this; }
    lb_counting_iterator & operator--() { --at; return *this; }
    lb_counting_iterator   operator++(int) { return {at++}; }
    lb_counting_iterator   operator--(int) { return {at--}; }
    bool operator==(const lb_counting_iterator & other) const { lb_count_turn(); return at == other.at; }
    bool operator!=(const lb_counting_iterator & other) const { return !(*this == other); }
};

#define LB_COUNTING(text)       lb_counting_iterator{text.data()}, lb_counting_iterator{text.data() + text.size()}
#define smatch                  match_results<lb_counting_iterator>
#define regex_match(text, ...)  regex_match(LB_COUNTING(text), __VA_ARGS__)
#define regex_search(text, ...) regex_search(LB_COUNTING(text), __VA_ARGS__)

#include "count_turns.h"

// Counting in the `while` that matches a character would double a grammar's time. The one that can
// run away, over the stacks, is counted where it compares them.
#undef while
#define lexicographical_compare(first, ...) lexicographical_compare((lb_count_turn(), first), __VA_ARGS__)
