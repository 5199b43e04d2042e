#include "cpu_gate.h"

#include <chrono>
#include <condition_variable>
#include <list>
#include <mutex>

#ifndef _WIN32
#    include <pthread.h>
#endif

namespace {

struct gate_queue {
    std::mutex              mutex;
    std::condition_variable changed;
    std::list<const void *> waiting;
    int32_t                 running = 0;
};

gate_queue * shared = [] {
#ifndef _WIN32
    // After a fork, the threads that were running or waiting do not exist in the child.
    pthread_atfork(nullptr, nullptr, [] { shared = new gate_queue; });
#endif
    return new gate_queue;
}();

} // namespace

namespace lb {

cpu_gate::cpu_gate(int32_t threads, int32_t cpus, const volatile int32_t * stop) {
    if (cpus == 0) {
        return;
    }
    std::unique_lock lock(shared->mutex);
    const auto       place = shared->waiting.insert(shared->waiting.end(), this);
    while (!*stop && (place != shared->waiting.begin() || (shared->running && shared->running + threads > cpus))) {
        shared->changed.wait_for(lock, std::chrono::milliseconds(20));
    }
    shared->waiting.erase(place);
    shared->running += taken = threads;
    shared->changed.notify_all();
}

cpu_gate::~cpu_gate() {
    if (taken) {
        const std::lock_guard lock(shared->mutex);
        shared->running -= taken;
        shared->changed.notify_all();
    }
}

} // namespace lb
