// Turning exceptions and logged errors into a status and a reason.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "llamabind.h"

namespace lb {

struct failure : std::runtime_error {
    failure(lb_status status, const std::string & reason) : std::runtime_error(reason), status(status) {}
    lb_status status;
};

// The errors logged on this thread during the current call. llama.cpp often gives no other reason for a failure.
std::string & logged_errors();

// The function receives what llama.cpp logs on this thread, and may throw. Pass NULL to remove it.
void observe_log(const std::function<void(const char *)> * function);

// Says that the current call loads a model with these parameters, for `loads_without_gpus`.
void note_loading(const llama_model_params & params);
bool loads_without_gpus();

// Makes the current call report LB_DEVICE if it fails. This is needed because llama.cpp catches our exception and returns
// NULL.
void blame_device();

void begin_call();
// Records the exception being handled. One that is not an lb::failure gets `status`.
lb_status record_exception(lb_status status);

template <typename F> int32_t guard(F && body, lb_status on_exception = LB_FAILED) {
    begin_call();
    try {
        body();
        return LB_OK;
    } catch (...) {
        return record_exception(on_exception);
    }
}

// Guards a body that returns a pointer, and treats NULL as a failure.
template <typename F> auto guard_new(F && body, lb_status on_failure = LB_FAILED) {
    decltype(body()) made = nullptr;
    guard([&] {
        if (!(made = body())) {
            throw failure(on_failure, "");
        }
    }, on_failure);
    return made;
}

// Runs `body` to its end on a thread with a stack of this size, for code that recurses on its input.
void on_stack(size_t bytes, const std::function<void()> & body);

class fields {
  public:
    fields();
    fields & add(std::string_view field);
    operator lb_fields() const { return {buffer.data(), buffer.size()}; }

  private:
    std::string & buffer;
};

} // namespace lb
