// llama.cpp aborts on some invalid model files. While it only reads files and builds graphs, we can turn those aborts into
// errors.
#pragma once

#include "guard.h"

namespace lb {

// While this object exists, a failed ggml assertion on its thread throws lb::failure. The status is LB_DEVICE for an
// assertion in a GPU backend, and otherwise LB_INVALID. Never hold one while computing a graph, because the pool's other
// threads would wait for this one forever.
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
