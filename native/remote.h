#pragma once

#include "llama.h"

namespace lb {

// Has later contexts send their graph to the model's RPC workers at every step.
void send_whole_graphs(const llama_model * model);

} // namespace lb
