#include "assertions.h"

#include <cstdio>
#include <exception>
#include <mutex>
#include <regex>
#include <thread>
#include <vector>

namespace {

thread_local int open_scopes = 0;

// An assertion starts with the path that its file had on the machine that built it.
std::string without_folder(const std::string & message) {
    const size_t slash = message.find_last_of("/\\", message.find(": "));
    return slash == std::string::npos ? message : message.substr(slash + 1);
}

// Each backend has a folder of its own, such as ggml-cuda.
bool is_in_gpu_backend(const std::string & message) {
    static const std::regex folder(R"(ggml-(cuda|metal|vulkan)[/\\][^/\\]*:\d+$)");
    return std::regex_search(message.substr(0, message.find(": ")), folder);
}

} // namespace

namespace lb {

assertions_throw::assertions_throw() { open_scopes++; }

assertions_throw::~assertions_throw() { open_scopes--; }

void on_assertion(const char * message) {
    // A second exception, from a destructor, would end the process without this message.
    if (open_scopes > 0 && std::uncaught_exceptions() == 0) {
        if (is_in_gpu_backend(message)) {
            blame_device();
            throw failure(LB_DEVICE, without_folder(message));
        }
        throw failure(LB_INVALID, "llama.cpp cannot use these values (" + without_folder(message) + ")");
    }
    // CUDA logs the cause before it aborts, and the process ends before Python can drain the log queue.
    fprintf(stderr, "%sllama.cpp aborted: %s\n", logged_errors().c_str(), message);
}

void require_threads(int count) {
    std::mutex               gate;
    std::unique_lock         closed(gate);
    std::vector<std::thread> threads;
    try {
        while (int(threads.size()) < count) {
            threads.emplace_back([&gate] { const std::lock_guard pass(gate); });
        }
    } catch (const std::exception &) {
        // Reported below, once those that did start are joined.
    }
    closed.unlock();
    for (std::thread & thread : threads) {
        thread.join();
    }
    if (int(threads.size()) < count) {
        throw failure(LB_FAILED, "only " + std::to_string(threads.size()) + " of " + std::to_string(count) +
                                     " more threads could be started. Lower threads, or raise the limit on processes or memory");
    }
}

} // namespace lb
