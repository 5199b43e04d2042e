// Applying a grammar to many candidates. Upstream tries each one on each stack, which takes seconds
// for a list of a thousand names. But where a token is refused, so is every token that begins with it.
#pragma once

#include <string_view>

#include "llama.h"

namespace lb {

// Which beginnings of a token decide for it. None do if the grammar names a token by its id.
enum class pruning { none, by_characters, by_bytes };

pruning pruning_for(std::string_view gbnf);

// The same result as llama_sampler_apply, for a grammar that can be pruned.
void apply_shortest_first(llama_sampler * grammar, pruning way, const llama_vocab * vocab, llama_token_data_array & array);

} // namespace lb
