// A ggml backend for the tests. It computes on the CPU, in memory of its own. Its file's name makes it CUDA,
// Metal or Vulkan, and it then takes memory, reads the KV cache and fails as that backend does.
// cmake/assumptions.json names the source of each behaviour. stand_in.py builds and controls it.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <system_error>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

enum fault : int64_t { none, no_device, busy, allocation, abort_in_compute, at_synchronization, recovered };
enum backend_kind { cuda, metal, vulkan };

const backend_kind mode = [] {
    Dl_info module;
    dladdr(&mode, &module);
    const char * file = std::strrchr(module.dli_fname, '/');
    return std::strstr(file, "metal") ? metal : std::strstr(file, "vulkan") ? vulkan : cuda;
}();
const char * const registry_name = mode == cuda ? "CUDA" : mode == metal ? "MTL" : "Vulkan";
const char * const device_name   = mode == cuda ? "CUDA0" : mode == metal ? "MTL0" : "Vulkan0";

// It lies in a mapped file, so that a test reaches the stand-in of another process too.
struct controls {
    std::atomic<int64_t> memory;        // bytes
    std::atomic<int64_t> fault;         // `no_device` and `busy` last, and the others strike once
    std::atomic<int64_t> spared;        // allocations or graphs that succeed before it strikes
    std::atomic<int64_t> smallest_head; // for flash attention
    std::atomic<int64_t> copies_to_host, bytes_to_host, synchronizations, cells_read, graphs;
    std::atomic<int64_t> two_cards; // otherwise CUDA and Vulkan see the same one
};

controls & control = [] () -> controls & {
    const int file   = open(getenv("STAND_IN_CONTROLS"), O_RDWR);
    void *    mapped = mmap(nullptr, sizeof(controls), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return *static_cast<controls *>(mapped);
}();

constexpr size_t     alignment = 128;
std::atomic<int64_t> used{0};

bool strikes(fault kind) {
    if (control.fault != kind || control.spared-- > 0) {
        return false;
    }
    control.fault = none;
    return true;
}

[[noreturn]] void cuda_error(const char * cause) {
    GGML_LOG_ERROR("CUDA error: %s\n", cause);
    GGML_LOG_ERROR("  current device: 0, in the stand-in\n");
    ggml_abort("/build/ggml/src/ggml-cuda/ggml-cuda.cu", 119, "CUDA error");
}

constexpr const char * busy_reason = "CUDA-capable device(s) is/are busy or unavailable";

bool is_busy() { return mode == cuda && control.fault == busy; }

size_t as_f16(const ggml_tensor * tensor) { return sizeof(ggml_fp16_t) * ggml_nelements(tensor); }

// A result's bytes, with the scratch space that the backend keeps behind it.
size_t allocation_size(ggml_backend_buffer_type_t, const ggml_tensor * op) {
    size_t size = ggml_nbytes(op);
    if (op->op != GGML_OP_FLASH_ATTN_EXT) {
        return size;
    }
    const ggml_tensor *q = op->src[0], *k = op->src[1], *v = op->src[2], *rows = op->src[5];
    if (mode == metal || (mode == cuda && k->type != GGML_TYPE_F16)) {
        size += as_f16(k) + as_f16(v);
    }
    if (mode == metal) {
        const int64_t workgroups = 32;
        size += sizeof(float) * std::min<int64_t>(q->ne[1], 32) * q->ne[2] * q->ne[3] * workgroups * (v->ne[0] + 2);
        if (rows) { // a copy of each sequence's cells
            size += (as_f16(k) + as_f16(v)) / (k->ne[1] * k->ne[3]) * ggml_nelements(rows);
        }
    }
    return size;
}

// The cells of the KV cache that an operation converts or attends to.
int64_t cells_read(const ggml_tensor * op) {
    if (op->op == GGML_OP_SOFT_MAX && op->src[1]) {
        return op->ne[0];
    } else if (op->op != GGML_OP_FLASH_ATTN_EXT) {
        return 0;
    }
    const ggml_tensor *q = op->src[0], *k = op->src[1], *rows = op->src[5];
    const bool converts = mode == cuda ? k->type != GGML_TYPE_F16 : mode == metal && ggml_is_quantized(k->type) && q->ne[1] >= 32;
    return (converts ? k->ne[1] : 0) + (rows ? ggml_nelements(rows) : k->ne[1]);
}

ggml_backend_dev_t cpu() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

void copy_to_host(const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
    control.copies_to_host++;
    control.bytes_to_host += size;
    std::memcpy(data, static_cast<const char *>(tensor->data) + offset, size);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    if (is_busy() || strikes(allocation) || used + int64_t(size) > control.memory) {
        if (mode == cuda) {
            GGML_LOG_ERROR("allocating %.2f MiB on device 0: cudaMalloc failed: %s\n", size / 1048576.0, is_busy() ? busy_reason : "out of memory");
        } else if (mode == metal) { // Vulkan writes to stderr, and not to the log
            GGML_LOG_ERROR("error: failed to allocate buffer, size = %8.2f MiB\n", size / 1048576.0);
        }
        return nullptr;
    }
    ggml_backend_buffer_i buffer = {};
    buffer.get_base    = [](ggml_backend_buffer_t self) { return self->context; };
    buffer.clear       = [](ggml_backend_buffer_t self, uint8_t value) { std::memset(self->context, value, self->size); };
    buffer.free_buffer = [](ggml_backend_buffer_t self) {
        used -= self->size;
        std::free(self->context);
    };
    buffer.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset, size_t size) {
        std::memcpy(static_cast<char *>(tensor->data) + offset, data, size);
    };
    buffer.get_tensor = [](ggml_backend_buffer_t, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
        control.synchronizations++;
        copy_to_host(tensor, data, offset, size);
    };
    used += size;
    return ggml_backend_buffer_init(type, buffer, std::aligned_alloc(alignment, GGML_PAD(size, alignment)), size);
}

ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) {
    static ggml_backend_buffer_type type = [&] {
        ggml_backend_buffer_type made = {{}, device, nullptr};
        made.iface.get_name      = [](ggml_backend_buffer_type_t) { return device_name; };
        made.iface.get_alignment = [](ggml_backend_buffer_type_t) { return alignment; };
        made.iface.alloc_buffer  = allocate;
        made.iface.get_alloc_size = allocation_size;
        return made;
    }();
    return &type;
}

struct stream {
    ggml_backend_t cpu;
    bool           lost_a_graph = false; // which shows at the next synchronization
    bool           has_error    = false; // from then on
};

stream & stream_of(ggml_backend_t backend) { return *static_cast<stream *>(backend->context); }

ggml_status compute(ggml_backend_t backend, ggml_cgraph * graph) {
    stream & self = stream_of(backend);
    if (self.has_error) {
        GGML_LOG_ERROR("the backend is in an error state from an earlier command buffer\n");
        return GGML_STATUS_FAILED;
    } else if (mode == cuda && strikes(abort_in_compute)) {
        cuda_error("an illegal memory access was encountered");
    } else if (self.lost_a_graph || (mode != cuda && strikes(at_synchronization))) {
        self.lost_a_graph = true; // its outputs keep what the last graph wrote
        return GGML_STATUS_SUCCESS;
    }
    if (strikes(recovered)) { // llama.cpp's own line, before it retries without pipeline parallelism
        GGML_LOG_ERROR("graph_reserve: failed to allocate compute buffers\n");
    }
    control.graphs++;
    for (int i = 0; i < graph->n_nodes; i++) {
        control.cells_read += cells_read(graph->nodes[i]);
    }
    return ggml_backend_graph_compute(self.cpu, graph);
}

void synchronize(ggml_backend_t backend) {
    control.synchronizations++;
    stream & self = stream_of(backend);
    if (self.lost_a_graph && !self.has_error) {
        self.has_error = true;
        if (mode == vulkan) {
            throw std::system_error(std::make_error_code(std::errc::io_error), "vk::Device::waitForFences: ErrorDeviceLost");
        }
        GGML_LOG_ERROR("ggml_metal_synchronize: error: command buffer 0 failed with status 5\n");
        GGML_LOG_ERROR("error: Insufficient Memory\n");
    }
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char *) {
    static ggml_guid guid = {'s', 't', 'a', 'n', 'd', '-', 'i', 'n'};
    ggml_backend_i backend = {};
    backend.get_name      = [](ggml_backend_t) { return device_name; };
    backend.graph_compute = compute;
    backend.synchronize   = synchronize;
    backend.free          = [](ggml_backend_t self) {
        ggml_backend_free(stream_of(self).cpu);
        delete &stream_of(self);
        delete self;
    };
    backend.get_tensor_async = [](ggml_backend_t, const ggml_tensor * tensor, void * data, size_t offset, size_t size) {
        copy_to_host(tensor, data, offset, size);
    };
    const ggml_backend_t inner = ggml_backend_dev_init(cpu(), nullptr);
    const auto           set_threads = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu()), "ggml_backend_set_n_threads");
    reinterpret_cast<ggml_backend_set_n_threads_t>(set_threads)(inner, 1);
    return new ggml_backend{&guid, backend, device, new stream{inner}};
}

bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) {
    if (op->op == GGML_OP_FLASH_ATTN_EXT) {
        const ggml_type type       = op->src[1]->type;
        const bool      takes_rows = mode == cuda || (mode == metal && (type == GGML_TYPE_F16 || ggml_is_quantized(type)));
        if ((op->src[5] && !takes_rows) || (type == GGML_TYPE_IQ4_NL && mode != vulkan) || op->src[1]->ne[0] < control.smallest_head) {
            return false;
        }
    }
    return ggml_backend_dev_supports_op(cpu(), op);
}

// Whether a batch is large enough to be worth copying weights from RAM.
bool offload_op(ggml_backend_dev_t, const ggml_tensor * op) {
    return (op->op == GGML_OP_MUL_MAT && op->ne[1] >= 32) || (op->op == GGML_OP_MUL_MAT_ID && op->ne[2] >= 32);
}

void get_memory(ggml_backend_dev_t, size_t * free, size_t * total) {
    if (is_busy()) {
        GGML_LOG_WARN("ggml_backend_cuda_device_get_memory: cudaMemGetInfo failed (%s), returning 0/0\n", busy_reason);
        *free = *total = 0;
        return;
    }
    *total = control.memory;
    *free  = control.memory > used ? control.memory - used : 0;
}

ggml_backend_dev_t get_device(ggml_backend_reg_t registry, size_t) {
    static ggml_backend_device device = [&] {
        ggml_backend_device made = {{}, registry, nullptr};
        made.iface.get_name        = [](ggml_backend_dev_t) { return device_name; };
        made.iface.get_description = [](ggml_backend_dev_t) { return "A stand-in"; };
        made.iface.get_type        = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
        made.iface.get_memory      = get_memory;
        made.iface.init_backend    = new_backend;
        made.iface.get_buffer_type = buffer_type;
        made.iface.supports_op     = supports_op;
        made.iface.offload_op      = offload_op;
        made.iface.supports_buft   = [](ggml_backend_dev_t self, ggml_backend_buffer_type_t type) { return type->device == self; };
        made.iface.get_props       = [](ggml_backend_dev_t self, ggml_backend_dev_props * props) {
            props->name              = ggml_backend_dev_name(self);
            props->description       = ggml_backend_dev_description(self);
            props->type              = ggml_backend_dev_type(self);
            props->device_id         = mode == metal ? nullptr : mode == vulkan && control.two_cards ? "0000:02:00.0" : "0000:01:00.0";
            props->caps.async        = true;
            props->caps.mmap_support = true;
            get_memory(self, &props->memory_free, &props->memory_total);
        };
        return made;
    }();
    return &device;
}

} // namespace

extern "C" ggml_backend_reg_t ggml_backend_init() {
    if (mode == cuda && control.fault == no_device) {
        GGML_LOG_ERROR("ggml_cuda_init: failed to initialize CUDA: no CUDA-capable device is detected\n");
    }
    static ggml_backend_reg registry = {GGML_BACKEND_API_VERSION, {}, nullptr};
    registry.iface.get_name         = [](ggml_backend_reg_t) { return registry_name; };
    registry.iface.get_device_count = [](ggml_backend_reg_t) -> size_t { return control.fault != no_device; };
    registry.iface.get_device       = get_device;
    return &registry;
}
