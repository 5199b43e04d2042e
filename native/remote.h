#pragma once

#include "llama.h"

namespace lb {

// Makes later contexts send their whole graph to the model's RPC workers at every step.
void send_whole_graphs(const llama_model * model);

// Throws lb::failure for a backend that was built for another ggml, as ggml's own loader refuses one.
void check_api_version(ggml_backend_reg_t registry);

} // namespace lb
