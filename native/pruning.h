// Applies a grammar to many candidates quickly. Upstream tries every candidate on every parser stack, which takes seconds
// for a grammar that lists a thousand names. But if a token is rejected, so is every token that starts with it, so this
// tries the short tokens first.
#pragma once

#include <string_view>

#include "llama.h"

namespace lb {

// Whether a rejected prefix rules out the whole token. It does not if the grammar refers to a token by its id.
enum class pruning { none, by_characters, by_bytes };

pruning pruning_for(std::string_view gbnf);

// The same result as llama_sampler_apply, for a grammar that can be pruned.
void apply_shortest_first(llama_sampler * grammar, pruning way, const llama_vocab * vocab, llama_token_data_array & array);

} // namespace lb
