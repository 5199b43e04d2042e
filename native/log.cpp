// One sink for llama.cpp's three loggers. It never calls Python, since any native thread may log.
#include <atomic>
#include <cstdarg>
#include <cstdio>
#include <deque>
#include <mutex>

#ifndef _WIN32
#    include <pthread.h>
#endif

#include "assertions.h"
#include "guard.h"
#include "log.h"
#include "mtmd-helper.h"

namespace {

constexpr size_t max_lines = 4096;
constexpr size_t max_bytes = 2000; // of a line, and of a failure's reason

struct line_queue {
    std::mutex              mutex;
    std::deque<std::string> lines;
    std::atomic<int32_t>    length{0};
    std::atomic<int32_t>    lowest{GGML_LOG_LEVEL_WARN};
};

// Never destroyed: other libraries' destructors may log at exit.
line_queue & queue = *new line_queue;

thread_local const std::function<void(const char *)> * observer = nullptr;

void sink(ggml_log_level level, const char * text, void *) try {
    thread_local std::string    line;
    thread_local ggml_log_level line_level = GGML_LOG_LEVEL_INFO;
    if (level != GGML_LOG_LEVEL_CONT) {
        line_level = level == GGML_LOG_LEVEL_NONE ? GGML_LOG_LEVEL_INFO : level;
    }
    const std::string_view fragment(text);
    const auto             says = [&](const char * words) { return fragment.find(words) != fragment.npos; };
    // llama.cpp counts "offloaded" layers whenever the RPC backend is loaded, even with no device.
    if (line_level == GGML_LOG_LEVEL_INFO && lb::loads_without_gpus() && says(": offload") && says(" to GPU")) {
        return;
    }
    // CUDA only warns that a card is busy or full.
    if ((line_level == GGML_LOG_LEVEL_ERROR || says("cudaMemGetInfo failed")) && lb::logged_errors().size() < max_bytes) {
        lb::logged_errors() += fragment.substr(0, max_bytes);
    }
    if (line_level < queue.lowest || fragment.empty()) {
        return;
    }
    line += fragment.substr(0, max_bytes);
    if (fragment.back() == '\n' || line.size() >= max_bytes) {
        const std::lock_guard lock(queue.mutex);
        if (queue.lines.size() == max_lines) {
            queue.lines.pop_front();
        }
        queue.lines.push_back(char(line_level) + line);
        queue.length = int32_t(queue.lines.size());
        line.clear();
    }
} catch (...) {
    // Out of memory: the line is lost, and the caller may be C.
}

void observed_sink(ggml_log_level level, const char * text, void *) {
    if (observer) {
        (*observer)(text);
    }
    sink(level, text, nullptr);
}

} // namespace

void lb::observe_log(const std::function<void(const char *)> * function) { observer = function; }

void lb_log_start(void) {
    mtmd_helper_log_set(sink, nullptr);
    llama_log_set(observed_sink, nullptr);
    // The default handler forks and attaches a debugger.
    ggml_set_abort_callback(lb::on_assertion);
#ifndef _WIN32
    const auto unlock = [] { queue.mutex.unlock(); };
    pthread_atfork([] { queue.mutex.lock(); }, unlock, unlock);
#endif
}

const int32_t * lb_log_length(void) { return reinterpret_cast<const int32_t *>(&queue.length); }

void lb_log_level(int32_t lowest) { queue.lowest = lowest; }

lb_fields lb_log_drain(void) try {
    lb::fields            out;
    const std::lock_guard lock(queue.mutex);
    for (const auto & line : queue.lines) {
        out.add(line);
    }
    queue.lines.clear();
    queue.length = 0;
    return out;
} catch (...) {
    return {"", 0};
}

// These replace common/log.cpp, which prints from a thread of its own and has no callback.

void common_log_add(common_log *, ggml_log_level level, const char * format, ...) {
    char    text[max_bytes];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    sink(level, text, nullptr);
}

common_log * common_log_main() { return nullptr; }
int  common_log_get_verbosity_thold() { return LOG_LEVEL_INFO; }
bool common_log_get_jsonl() { return false; }
void common_log_add_json(common_log *, const char *, const common_json &) {}
void common_log_set_prefix(common_log *, bool) {}
void common_log_set_timestamps(common_log *, bool) {}
void common_log_default_callback(ggml_log_level level, const char * text, void *) { sink(level, text, nullptr); }
