// A context's thread pool, which adapts its size to the cores that are available.
//
// ggml's threads spin at a barrier after every op. When another program takes a core from one of them, the others wait for
// that program's whole time slice, and two threads become many times slower than one. So the pool shrinks to the cores that
// it really gets, and grows again when cores are idle. It reads both from Linux's /proc. On other systems its size is
// fixed.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <vector>

#include "ggml.h"

namespace lb {

class adaptive_threadpool {
  public:
    using clock = std::chrono::steady_clock;

    // When a GPU does the work, the threads must not spin, because every step wakes them without giving them work.
    adaptive_threadpool(int max_threads, bool spins);

    // Call these around each step. After `begin`, `size` and `pool` are those to use.
    void begin();
    void end();

    int size() const { return threads; }

    const std::shared_ptr<ggml_threadpool> & pool() const { return workers; }

  private:
    const int                        max_threads;
    int                              threads, wanted;
    std::shared_ptr<ggml_threadpool> workers;
    std::vector<long>                helpers; // the system's ids of the pool's own threads

    // Totals in seconds since contention was last measured. A wait is time that a thread was runnable but had no core.
    clock::time_point step_began, step_ended;
    double            computed = 0, caller_waited = 0, caller_waits_before = 0, helper_waits_before = 0;
    double            contended_for = 0;

    clock::time_point checked_at, grew_at;
    double            idle_before = 0, computed_since_check = 0;
    double            idle_check_interval; // in seconds

    void   resize(int count);
    void   grow_if_idle(bool was_idle);
    void   measure_contention(bool grows);
    void   shrink_by(double lost);
    double helper_waits() const;
};

} // namespace lb
