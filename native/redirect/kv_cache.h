// Included ahead of upstream's KV cache. To place a step of several passes, `prepare` tries each in
// turn and then takes them back. In a sliding window, a pass also drops every cell older than one
// that it overwrites. Those are not brought back, though the earlier passes have yet to read them.
// So upstream's function gets another name, and ours puts all the cells back after it.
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
    if (n_swa == 0 || ubatches.size() < 2) {
        return try_passes(ubatches);
    }
    llama_kv_cells_vec before = v_cells;
    slot_info_vec_t    places = try_passes(ubatches);
    for (size_t stream = 0; stream < before.size(); stream++) {
        v_cells[stream] = std::move(before[stream]);
    }
    return places;
}

#define prepare try_passes
