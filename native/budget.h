// A limit on the CPU time and the stack that upstream's grammars and templates spend on one input. Their loops poll it (see
// redirect/count_turns.h). It counts CPU time, so that a busy machine accepts the same inputs as an idle one.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

namespace lb {

class budget {
  public:
    // The stack that work under a budget may use. Work that recurses on its input needs a thread with twice that.
    static constexpr size_t max_stack = 32 << 20;

    // The error message starts with `work` and ends with `advice`. `stop` may be NULL.
    budget(int milliseconds, const char * work, const char * advice, const int32_t * stop = nullptr) :
        milliseconds(milliseconds), work(work), advice(advice), stop(stop) {}

    // Runs `body` on this thread. Throws lb::failure once all runs together are over the limit, or `*stop` is set.
    void run(const std::function<void()> & body);
    bool spent() const { return end != ending::none; }

  private:
    friend void poll_budget();
    enum class ending { none, stopped, time, stack };

    void poll();

    const int                             milliseconds;
    const char * const                    work;
    const char * const                    advice;
    const volatile int32_t * const        stop;
    ending                                end         = ending::none;
    double                                used        = 0; // seconds, in earlier runs
    double                                run_start   = 0;
    uintptr_t                             stack_start = 0;
    std::chrono::steady_clock::time_point next_reading;
};

} // namespace lb
