// Finds and clears NaN and infinities in a context's KV cache.
//
// The attention mask cannot hide such a cell, because adding to it or multiplying it by 0 gives NaN. So a cell that stays
// behind corrupts the output of every sequence, even if it belongs to none of them.
#pragma once

#include <vector>

#include "llama.h"

namespace lb {

struct range {
    ggml_tensor * tensor;
    size_t        offset, size;
};

// Create this before a step, to check afterwards only what the step wrote for a sequence. Checking every cell would copy a
// GPU's whole KV cache to the host.
class new_cells {
  public:
    new_cells(llama_context * context, llama_seq_id seq);
    bool are_finite() const;

  private:
    llama_context *    context;
    llama_seq_id       seq;
    std::vector<range> lasting; // the sequence's earlier data, which no step overwrites
};

// Sets every such value to 0. Call it before the sequences that wrote them are removed.
void zero_non_finite(llama_context * context);

} // namespace lb
