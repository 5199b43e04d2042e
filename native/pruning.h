// Applying a grammar to many candidates. Upstream tries each one on each stack, which takes seconds
// for a list of a thousand names. But where a token is refused, so is every token that begins with it.
#pragma once

#include <string_view>

#include "llama.h"

namespace lb {

// Whether a grammar names no token by id. Only then does the text alone decide.
bool matches_only_text(std::string_view gbnf);

// The same result as llama_sampler_apply, for such a grammar.
void apply_shortest_first(llama_sampler * grammar, const llama_vocab * vocab, llama_token_data_array & array);

} // namespace lb
