// In front of ggml-backend.cpp. When a graph's buffer cannot be allocated, ggml keeps the plan that
// needed it, and the next graph of that shape is placed in no buffer: a segmentation fault. mtmd
// goes on to that graph at once, since it does not look at the first result.
#include "ggml-alloc.h"
#include "ggml-impl.h"

static bool lb_reserve_or_forget(ggml_gallocr_t allocator, ggml_cgraph * graph, const int * node_ids, const int * leaf_ids) {
    if (ggml_gallocr_reserve_n(allocator, graph, node_ids, leaf_ids)) {
        return true;
    }
    ggml_cgraph empty = {};
    ggml_gallocr_reserve_n(allocator, &empty, node_ids, leaf_ids);
    return false;
}

#define ggml_gallocr_reserve_n lb_reserve_or_forget
