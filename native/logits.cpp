#include "logits.h"

#include <algorithm>
#include <cmath>

namespace lb {

void top_tokens(const float * logits, int32_t n, const uint32_t * mask, size_t k, std::vector<llama_token_data> & out) {
    const auto better = [](const llama_token_data & a, const llama_token_data & b) {
        return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
    };
    out.clear();
    float bar = -INFINITY; // the heap's worst logit, once it is full
    for (int32_t start = 0; start < n; start += 32) {
        const int32_t end = std::min(start + 32, n);
        int           above = 0; // this loop vectorizes, and rules out nearly every block
        for (int32_t i = start; i < end; i++) {
            above += logits[i] > bar;
        }
        if (!above || (mask && !mask[start / 32])) {
            continue;
        }
        for (int32_t i = start; i < end; i++) {
            if (!(logits[i] > bar) || !allowed(mask, i)) {
                continue;
            }
            if (out.size() == k) {
                std::pop_heap(out.begin(), out.end(), better);
                out.pop_back();
            }
            out.push_back({i, logits[i], 0});
            std::push_heap(out.begin(), out.end(), better);
            if (out.size() == k) {
                bar = out.front().logit;
            }
        }
    }
    std::sort_heap(out.begin(), out.end(), better);
}

float log_normalizer(const float * logits, int32_t n, float highest) {
    double sum = 0;
    for (int32_t i = 0; i < n; i++) {
        sum += std::exp(logits[i] - highest);
    }
    return highest + float(std::log(sum));
}

} // namespace lb
