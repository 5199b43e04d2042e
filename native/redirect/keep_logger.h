// Included ahead of upstream's memory fitting, which points the global logger at its own stack
// for a while. A context that logs on another thread would then read freed memory.
#include "llama.h"

#define llama_log_set(...) ((void) 0)
