#include "guard.h"

#include <exception>

#ifdef _WIN32
#    include <process.h>
#    include <windows.h>
#else
#    include <pthread.h>
#endif

namespace {

thread_local std::string last_reason;
thread_local lb_status   last_status = LB_OK;
thread_local bool        device_failed;
thread_local bool        without_gpus;

struct stack_job {
    const std::function<void()> & body;
    std::exception_ptr            error;
    std::string                   logged;

    void run() {
        try {
            body();
        } catch (...) {
            error = std::current_exception();
        }
        logged.swap(lb::logged_errors());
    }
};

bool run_on_thread(size_t stack, stack_job & job) {
#ifdef _WIN32
    const auto entry  = [](void * job) { static_cast<stack_job *>(job)->run(); return 0u; };
    const auto thread = reinterpret_cast<HANDLE>(
        _beginthreadex(nullptr, unsigned(stack), entry, &job, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr));
    return thread && WaitForSingleObject(thread, INFINITE) == WAIT_OBJECT_0 && CloseHandle(thread);
#else
    const auto     entry = [](void * job) -> void * { static_cast<stack_job *>(job)->run(); return nullptr; };
    pthread_attr_t attributes;
    pthread_t      thread;
    pthread_attr_init(&attributes);
    const bool started = pthread_attr_setstacksize(&attributes, stack) == 0 &&
                         pthread_create(&thread, &attributes, entry, &job) == 0;
    pthread_attr_destroy(&attributes);
    return started && pthread_join(thread, nullptr) == 0;
#endif
}

} // namespace

namespace lb {

std::string & logged_errors() {
    thread_local std::string errors;
    return errors;
}

void note_loading(const llama_model_params & params) { without_gpus = params.devices && !params.devices[0]; }

bool loads_without_gpus() { return without_gpus; }

void blame_device() { device_failed = true; }

void begin_call() {
    last_status   = LB_OK;
    device_failed = false;
    without_gpus  = false;
    logged_errors().clear();
}

lb_status record_exception(lb_status status) {
    try {
        throw;
    } catch (const failure & error) {
        status      = error.status;
        last_reason = error.what();
    } catch (const std::bad_alloc &) {
        status      = LB_FAILED;
        last_reason = "out of memory";
    } catch (const std::exception & error) {
        last_reason = error.what();
    } catch (...) {
        last_reason = "unknown C++ exception";
    }
    last_reason += "\n" + logged_errors();
    if (status == LB_INVALID && last_reason.find(std::bad_alloc().what()) != std::string::npos) {
        status      = LB_FAILED; // upstream's parsers report it as an error in their input
        last_reason = "out of memory";
    }
    return last_status = device_failed ? LB_DEVICE : status;
}

void on_stack(size_t bytes, const std::function<void()> & body) {
    constexpr size_t unit = 1 << 20; // macOS wants whole pages
    stack_job        job{body, nullptr, {}};
    if (!run_on_thread((bytes + unit - 1) / unit * unit, job)) {
        throw failure(LB_FAILED, "could not start a thread with " + std::to_string(bytes >> 20) +
                                 " MiB of stack. Free some memory, or raise the process's limits on memory and threads.");
    }
    logged_errors() += job.logged;
    if (job.error) {
        std::rethrow_exception(job.error);
    }
}

static std::string & fields_buffer() {
    thread_local std::string buffer;
    return buffer;
}

fields::fields() : buffer(fields_buffer()) {
    std::string().swap(buffer); // a large list must not stay allocated
}

fields & fields::add(std::string_view field) {
    const auto size = uint32_t(field.size());
    buffer.append(reinterpret_cast<const char *>(&size), sizeof size).append(field);
    return *this;
}

} // namespace lb

const char * lb_error(void) { return last_reason.c_str(); }

int32_t lb_error_status(void) { return last_status; }
