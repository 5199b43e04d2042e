// Included ahead of upstream's KV cache. To place a step of several passes, `prepare` tries each in
// turn and then takes them back. In a sliding window, a pass also drops every cell older than one
// that it overwrites. Those are not brought back, though the earlier passes have yet to read them.
// So upstream's function gets another name, and ours puts all the cells back after it.
//
// Ours also shows our attention kernel the position of each cell, so that it can add them up in that order.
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

// That file's own call is renamed too. Its argument is not const, so an overload leads it back to ours.
#define prepare(...)                         \
    prepare(__VA_ARGS__);                    \
    slot_info_vec_t try_passes(__VA_ARGS__); \
    slot_info_vec_t try_passes(std::vector<llama_ubatch> & ubatches) { return prepare(ubatches); }
#include "llama-kv-cache.h"
#undef prepare

llama_kv_cache::slot_info_vec_t llama_kv_cache::prepare(const std::vector<llama_ubatch> & ubatches) {
    llama_kv_cells_vec before = n_swa > 0 && ubatches.size() > 1 ? v_cells : llama_kv_cells_vec();
    slot_info_vec_t    places = try_passes(ubatches);
    std::move(before.begin(), before.end(), v_cells.begin());
    for (const kv_layer & layer : layers) {
        if (n_stream == 1 && layer.k && layer.k->buffer && ggml_backend_buffer_is_host(layer.k->buffer)) {
            lb::kernels::set_positions(layer.k, v_cells[0].pos.data());
        }
    }
    return places;
}

#define prepare try_passes
