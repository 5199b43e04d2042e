// Included ahead of upstream's KV cache, to fix a bug in `prepare`. To place a batch of several micro-batches, it applies
// each one in turn and then undoes them. With a sliding window, a micro-batch also evicts every cell older than one that it
// overwrites. Upstream does not restore those cells, although the earlier micro-batches still have to read them. So this
// header renames upstream's function, and our replacement calls it and then restores all the cells.
//
// The replacement also gives our attention kernel the position of each cell, so that it can sum in the order of positions.
#include <algorithm>
#include <bitset>
#include <iterator>
#include <set>
#include <vector>

#include "../kernels/annotations.h"
#include "llama-cparams.h"
#define private public // for the array of positions
#include "llama-kv-cells.h"
#undef private
#include "llama-graph.h"
#include "llama-memory.h"

// The macro also renames that file's own call. Its argument is not const, so an overload sends that call to our
// replacement.
#define prepare(...)                         \
    prepare(__VA_ARGS__);                          \
    slot_info_vec_t upstream_prepare(__VA_ARGS__); \
    slot_info_vec_t upstream_prepare(std::vector<llama_ubatch> & ubatches) { return prepare(ubatches); }
#include "llama-kv-cache.h"
#undef prepare

llama_kv_cache::slot_info_vec_t llama_kv_cache::prepare(const std::vector<llama_ubatch> & ubatches) {
    llama_kv_cells_vec before = n_swa > 0 && ubatches.size() > 1 ? v_cells : llama_kv_cells_vec();
    slot_info_vec_t    places = upstream_prepare(ubatches);
    std::move(before.begin(), before.end(), v_cells.begin());
    for (const kv_layer & layer : layers) {
        if (n_stream == 1 && layer.k && layer.k->buffer && ggml_backend_buffer_is_host(layer.k->buffer)) {
            lb::kernels::set_positions(layer.k, v_cells[0].pos.data());
        }
    }
    return places;
}

#define prepare upstream_prepare
