// NaN and infinities in a context's cache.
//
// A mask cannot hide such a cell, since adding to it or multiplying it by 0 gives NaN. So one that
// stays behind, even in no sequence, spoils the answers of every other.
#pragma once

#include "llama.h"

namespace lb {

// Reads every cell of the sequence, which is slow.
bool is_finite(llama_context * context, llama_seq_id seq);

// Sets every such value to 0. Call it before the sequences that wrote them are removed.
void zero_non_finite(llama_context * context);

} // namespace lb
