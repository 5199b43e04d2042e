// ggml's threads spin while they wait for each other, so two contexts that compete for the same
// cores each run hundreds of times slower. Taking turns avoids that.
#pragma once

#include <cstdint>

namespace lb {

class cpu_gate {
  public:
    // Waits, first come first served, until `threads` more fit in `cpus` or nothing else runs.
    // Gives up waiting once `*stop` is set.
    cpu_gate(int32_t threads, int32_t cpus, const volatile int32_t * stop);
    ~cpu_gate();
    cpu_gate(const cpu_gate &) = delete;

  private:
    int32_t taken = 0;
};

} // namespace lb
