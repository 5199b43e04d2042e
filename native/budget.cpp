#include "budget.h"

#include <utility>

#include "guard.h"
#include "polling.h"

#ifdef _WIN32
#    include <intrin.h>
#    include <windows.h>
#else
#    include <time.h>
#endif

namespace {

// This does not derive from std::exception, so that upstream's handlers do not catch it.
struct unwind {};

thread_local lb::budget * current = nullptr;

[[maybe_unused]] const bool grammars_poll = (llama_grammar_set_poll(lb::poll_budget), true);

double thread_seconds() {
#ifdef _WIN32
    FILETIME created, exited, kernel, user;
    GetThreadTimes(GetCurrentThread(), &created, &exited, &kernel, &user);
    const auto ticks = [](FILETIME time) { return uint64_t(time.dwHighDateTime) << 32 | time.dwLowDateTime; };
    return double(ticks(kernel) + ticks(user)) * 1e-7;
#else
    timespec time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return double(time.tv_sec) + double(time.tv_nsec) * 1e-9;
#endif
}

uintptr_t stack_position() {
#ifdef _MSC_VER
    return reinterpret_cast<uintptr_t>(_AddressOfReturnAddress());
#else
    return reinterpret_cast<uintptr_t>(__builtin_frame_address(0)); // a sanitizer moves locals off the stack
#endif
}

} // namespace

namespace lb {

void poll_budget() {
    if (current) {
        current->poll();
    }
}

void budget::poll() {
    if (stop && *stop) {
        end = ending::stopped;
    } else if (stack_position() + max_stack < stack_start) {
        end = ending::stack;
    } else if (const auto now = std::chrono::steady_clock::now(); now >= next_reading) {
        next_reading = now + std::chrono::milliseconds(2); // reading the CPU time is a system call
        if (used + thread_seconds() - run_start > milliseconds * 1e-3) {
            end = ending::time;
        }
    }
    if (spent()) {
        throw unwind();
    }
}

void budget::run(const std::function<void()> & body) {
    run_start   = thread_seconds();
    stack_start = stack_position();
    budget * const outer = std::exchange(current, this);
    try {
        body();
    } catch (...) {
        if (!spent()) {
            current = outer;
            throw;
        }
    }
    current = outer;
    used += thread_seconds() - run_start;
    // Checked even after a normal return, since a few of upstream's handlers swallow everything.
    switch (end) {
        case ending::none:
            return;
        case ending::stopped:
            throw failure(LB_ABORTED, "the request has ended");
        case ending::time:
            throw failure(LB_INVALID, std::string(work) + " takes over the limit of " + std::to_string(milliseconds) + " ms. " + advice);
        case ending::stack:
            throw failure(LB_INVALID, std::string(work) + " recurses past the limit of " + std::to_string(max_stack >> 20) + " MiB of stack. " + advice);
    }
}

} // namespace lb
