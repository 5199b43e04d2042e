#include "adaptive_threadpool.h"

#include <algorithm>
#include <cstdio>
#include <ctime>
#include <string>

#include "assertions.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "guard.h"

#ifdef __linux__
#    include <sched.h>
#    include <sys/syscall.h>
#    include <unistd.h>
#endif

namespace {

constexpr double sample_seconds  = 0.1;  // compute time over which waits are averaged
constexpr double lasting_seconds = 0.2;  // how long contention must last, so that the caller's short bursts do not shrink the pool
constexpr double trial_seconds   = 0.02; // how long a pool spins to measure contention on a busy machine
constexpr double tolerated_loss  = 0.3;  // in cores
constexpr double min_check_interval = 0.25, max_check_interval = 8;

double seconds_since(lb::adaptive_threadpool::clock::time_point then) {
    return std::chrono::duration<double>(lb::adaptive_threadpool::clock::now() - then).count();
}

// The pool lives in the CPU backend, which is a loadable module.
template <class Function> Function * from_cpu_backend(const char * name) {
    const auto cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    return reinterpret_cast<Function *>(ggml_backend_reg_get_proc_address(cpu, name));
}

// Without a pool, ggml starts and joins its threads for every graph.
std::shared_ptr<ggml_threadpool> new_pool(int threads, bool spins) {
    auto params = ggml_threadpool_params_default(threads);
#if defined(__x86_64__) || defined(_M_X64)
    // Idle threads spin for about 5 ms per unit. This covers the gap between two steps, while the default would keep the
    // cores busy long after the last step.
    params.poll = 3;
#endif
    params.poll = spins ? params.poll : 0;
    lb::require_threads(threads - 1);
    return {from_cpu_backend<decltype(ggml_threadpool_new)>("ggml_threadpool_new")(&params),
            from_cpu_backend<decltype(ggml_threadpool_free)>("ggml_threadpool_free")};
}

#ifdef __linux__

long own_id() { return syscall(SYS_gettid); }

// The seconds for which a thread has been ready to run, but without a core.
double waits_of(long thread) {
    unsigned long long nanoseconds = 0;
    if (FILE * file = std::fopen(("/proc/self/task/" + std::to_string(thread) + "/schedstat").c_str(), "re")) {
        nanoseconds = std::fscanf(file, "%*u %llu", &nanoseconds) == 1 ? nanoseconds : 0;
        std::fclose(file);
    }
    return nanoseconds / 1e9;
}

// The seconds for which the cores that we may use have been idle.
double idle_seconds() {
    cpu_set_t  allowed;
    const bool is_known = sched_getaffinity(0, sizeof(allowed), &allowed) == 0;
    double     ticks    = 0;
    if (FILE * file = std::fopen("/proc/stat", "re")) {
        char line[256];
        for (bool is_sum = true; std::fgets(line, sizeof(line), file) && line[0] == 'c'; is_sum = false) {
            unsigned           cpu;
            unsigned long long idle, on_disk;
            if (!is_sum && std::sscanf(line, "cpu%u %*u %*u %*u %llu %llu", &cpu, &idle, &on_disk) == 3 &&
                (!is_known || CPU_ISSET(cpu, &allowed))) {
                ticks += double(idle + on_disk);
            }
        }
        std::fclose(file);
    }
    return ticks / sysconf(_SC_CLK_TCK);
}

// Whether there is a core for each thread, judging by the number of runnable threads. Inside a container, that number is
// too high.
bool cores_look_free(int threads) {
    cpu_set_t allowed;
    int       running = 1;
    if (FILE * file = std::fopen("/proc/loadavg", "re")) {
        running = std::fscanf(file, "%*s %*s %*s %d", &running) == 1 ? running : 1;
        std::fclose(file);
    }
    return sched_getaffinity(0, sizeof(allowed), &allowed) != 0 || running - 1 + threads <= CPU_COUNT(&allowed);
}

// ggml does not expose a pool's threads, so this runs a graph of one op, in which each thread records its id and then spins
// for `seconds`.
std::vector<long> helper_ids(ggml_threadpool * pool, int threads, double seconds = 0) {
    struct thread_probe { std::vector<long> ids; lb::adaptive_threadpool::clock::time_point began; double seconds; };
    thread_probe           call{std::vector<long>(threads), lb::adaptive_threadpool::clock::now(), seconds};
    const ggml_context_ptr ctx(ggml_init({ggml_tensor_overhead() + ggml_graph_overhead_custom(2, false) + 1024, nullptr, false}));
    const ggml_custom_op_t note = [](ggml_tensor *, int ith, int, void * out) {
        thread_probe & call = *static_cast<thread_probe *>(out);
        call.ids[ith]       = own_id();
        while (seconds_since(call.began) < call.seconds) {}
    };
    ggml_cgraph *          graph = ggml_new_graph_custom(ctx.get(), 2, false);
    ggml_build_forward_expand(graph, ggml_custom_4d(ctx.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, note, threads, &call));
    const ggml_backend_ptr cpu(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr));
    from_cpu_backend<void(ggml_backend_t, int)>("ggml_backend_set_n_threads")(cpu.get(), threads);
    from_cpu_backend<void(ggml_backend_t, ggml_threadpool *)>("ggml_backend_cpu_set_threadpool")(cpu.get(), pool);
    ggml_backend_graph_compute(cpu.get(), graph);
    return {call.ids.begin() + 1, call.ids.end()}; // the first is the calling thread
}

#else

long own_id() { return 0; }

double waits_of(long) { return 0; }

double idle_seconds() { return 0; }

bool cores_look_free(int) { return true; }

std::vector<long> helper_ids(ggml_threadpool *, int, double = 0) { return {}; }

#endif

} // namespace

namespace lb {

adaptive_threadpool::adaptive_threadpool(int max_threads, bool spins) : max_threads(max_threads), threads(max_threads), wanted(max_threads), workers(new_pool(max_threads, spins)), idle_check_interval(min_check_interval) {}

// A pool cannot run with fewer threads than it has, since the others would spin between the graphs.
void adaptive_threadpool::resize(int count) {
    try {
        workers = new_pool(count, true);
        threads = count;
        helpers.clear();
    } catch (const failure &) { // no thread can be started now
        wanted = threads;
    }
    computed = caller_waited = contended_for = computed_since_check = 0;
    checked_at  = clock::now();
    idle_before = idle_seconds();
}

double adaptive_threadpool::helper_waits() const {
    double sum = 0;
    for (const long id : helpers) {
        sum += waits_of(id);
    }
    return sum;
}

void adaptive_threadpool::grow_if_idle(bool was_idle) {
    const double passed = seconds_since(checked_at);
    if (passed < idle_check_interval) {
        return;
    }
    const double idle = idle_seconds();
    // Do not count the time for which this pool's own cores were idle.
    const double resting = threads * std::max(0.0, 1 - computed_since_check / passed);
    const int    spare   = int((idle - idle_before) / passed - resting + tolerated_loss);
    checked_at           = clock::now();
    idle_before          = idle;
    computed_since_check = 0;
    if (was_idle && cores_look_free(max_threads)) { // whoever used the cores meanwhile has finished
        wanted  = max_threads;
        grew_at = checked_at;
    } else if (spare > 0 || seconds_since(grew_at) > 4 * max_check_interval) { // some containers report no idle time
        wanted  = std::min(max_threads, threads + std::max(spare, 1));
        grew_at = checked_at;
    }
}

// Measures contention before a step. With one thread too many, a step can take seconds, because each of its barriers waits
// for the OS scheduler.
void adaptive_threadpool::measure_contention(bool grows) {
    helpers           = helper_ids(workers.get(), threads);
    const double had  = helper_waits() + waits_of(own_id());
    const auto   then = clock::now();
    const auto   used = std::clock();
    helper_ids(workers.get(), threads, trial_seconds);
    const double seconds = seconds_since(then);
    const double lost    = (helper_waits() + waits_of(own_id()) - had) / seconds;
    const double got     = double(std::clock() - used) / CLOCKS_PER_SEC / seconds; // cores used by the whole process
    // This process's other threads are often busy just as a request begins, and soon stop.
    shrink_by(grows ? lost : std::min(lost, threads - got));
    if (wanted != threads) {
        resize(wanted);
    }
}

void adaptive_threadpool::shrink_by(double lost) {
    if (lost > tolerated_loss) {
        wanted = std::max(1, int(threads - lost + tolerated_loss / 2));
        // Cores can look idle and still be unavailable, for example under a CPU quota. So each failed attempt to grow
        // doubles the wait before the next.
        idle_check_interval = seconds_since(grew_at) < 2 ? std::min(max_check_interval, 2 * idle_check_interval) : min_check_interval;
        grew_at             = clock::now() - std::chrono::seconds(2);
    }
}

void adaptive_threadpool::begin() {
    // The threads of an idle pool are asleep, so the system does not count them as running.
    const bool was_idle = seconds_since(step_ended) > lasting_seconds;
    if (wanted == threads && threads < max_threads) {
        grow_if_idle(was_idle);
    }
    const bool grows = wanted > threads;
    if (wanted != threads) {
        resize(wanted);
    }
    if (threads > 1 && (grows || (was_idle && !cores_look_free(threads)))) {
        measure_contention(grows);
        helper_waits_before = helper_waits();
    }
    if (threads > 1) {
        if (helpers.empty()) {
            helpers             = helper_ids(workers.get(), threads);
            helper_waits_before = helper_waits();
        }
        caller_waits_before = waits_of(own_id());
    }
    step_began = clock::now();
}

void adaptive_threadpool::end() {
    const double seconds = seconds_since(step_began);
    computed_since_check += seconds;
    step_ended = clock::now();
    if (threads == 1) {
        return;
    }
    computed += seconds;
    caller_waited += waits_of(own_id()) - caller_waits_before;
    if (computed < sample_seconds) {
        return;
    }
    const double waits = helper_waits();
    const double lost  = (caller_waited + waits - helper_waits_before) / computed;
    contended_for      = lost > tolerated_loss ? contended_for + computed : 0;
    if (contended_for >= lasting_seconds) {
        shrink_by(lost);
    }
    helper_waits_before = waits;
    computed = caller_waited = 0;
}

} // namespace lb
