// ggml's threads spin while they wait for each other, so two contexts that compete for the same
// cores each run hundreds of times slower. Taking turns avoids that.
#pragma once

#include <cstdint>

namespace lb {

class turn {
  public:
    // Waits, first come first served, until `threads` more fit in `cpus` or nothing else runs.
    // Gives up waiting once `*stop` is set.
    turn(int32_t threads, int32_t cpus, const volatile int32_t * stop);
    ~turn();
    turn(const turn &) = delete;

  private:
    int32_t taken = 0;
};

} // namespace lb
