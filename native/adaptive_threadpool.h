// The threads that compute for a context, and how many of them there should be now.
//
// ggml's threads spin at a barrier after every op. When another program takes a core from one of them, all the
// rest wait out its whole time slice, and two threads are many times slower than one. So the pool shrinks to the
// cores that it really gets, and grows again when cores are idle. It learns both from Linux; elsewhere it is fixed.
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

    // Beside a GPU the threads must not spin: every step wakes them, though it has no work for them.
    adaptive_threadpool(int most, bool spins);

    // Call these around each step. After `begin`, `size` and `pool` are those to use.
    void begin();
    void end();

    int size() const { return threads; }

    const std::shared_ptr<ggml_threadpool> & pool() const { return workers; }

  private:
    const int                        most;
    int                              threads, wanted;
    std::shared_ptr<ggml_threadpool> workers;
    std::vector<long>                helpers; // the system's ids of the pool's own threads

    // Of the steps since the last verdict, in seconds. A wait is time spent ready to run, but without a core.
    clock::time_point step_began, step_ended;
    double            computed = 0, caller_waited = 0, caller_waits_before = 0, helper_waits_before = 0;
    double            contended_for = 0;

    clock::time_point looked_at, grew_at;
    double            idle_before = 0, computed_since_look = 0;
    double            patience; // seconds between looks for idle cores

    void   resize(int count);
    void   grow_if_idle(bool has_rested);
    void   try_out(bool grows);
    void   shrink_by(double lost);
    double helper_waits() const;
};

} // namespace lb
