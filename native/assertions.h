// llama.cpp asserts on what a file says. While it only reads files and builds graphs, those can be errors.
#pragma once

#include "guard.h"

namespace lb {

// While one of these lives, a failed ggml assertion on its thread throws lb::failure: LB_DEVICE if it
// lies in a GPU's backend, else LB_INVALID.
// Never hold one around computing: the other threads of the pool would wait for this one for good.
class assertions_throw {
  public:
    assertions_throw();
    ~assertions_throw();
    assertions_throw(const assertions_throw &)             = delete;
    assertions_throw & operator=(const assertions_throw &) = delete;
};

// ggml's abort callback. If it returns, ggml ends the process.
void on_assertion(const char * message);

// Throws lb::failure(LB_INVALID) if a new context's graph would fail an assertion once it is computed.
// Otherwise it returns that graph.
ggml_cgraph * check_graph(llama_context * context, const llama_context_params & params);

// Throws lb::failure(LB_FAILED) unless this many more threads can run at once. ggml asserts that
// they start, and cannot stop those that it has started by then.
void require_threads(int count);

} // namespace lb
