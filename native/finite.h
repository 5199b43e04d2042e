// NaN and infinities in a context's cache.
//
// A mask cannot hide such a cell, since adding to it or multiplying it by 0 gives NaN. So one that
// stays behind, even in no sequence, spoils the answers of every other.
#pragma once

#include <vector>

#include "llama.h"

namespace lb {

struct range {
    ggml_tensor * tensor;
    size_t        offset, size;
};

// Made before a step, it can check what the step wrote for a sequence. Reading every cell would copy
// a GPU's whole cache to the host.
class new_cells {
  public:
    new_cells(llama_context * context, llama_seq_id seq);
    bool are_finite() const;

  private:
    llama_context *    context;
    llama_seq_id       seq;
    std::vector<range> lasting; // what the sequence held that no step overwrites
};

// Sets every such value to 0. Call it before the sequences that wrote them are removed.
void zero_non_finite(llama_context * context);

} // namespace lb
