// Scans over a raw row of logits, which avoid building a record for every token.
#pragma once

#include <vector>

#include "llama.h"

namespace lb {

inline bool allowed(const uint32_t * mask, llama_token token) {
    return !mask || (mask[token / 32] >> (token % 32) & 1);
}

// The best `k` allowed tokens that have a logit above minus infinity, best first.
void top_tokens(const float * logits, int32_t n, const uint32_t * mask, size_t k, std::vector<llama_token_data> & out);

// What to subtract from a logit to get its log-probability.
float log_normalizer(const float * logits, int32_t n, float highest);

} // namespace lb
