// The weight types that our matmul supports. To add one, write its format as format.h describes, and list it here.
#pragma once

#include "block_formats.h"
#include "codebook_formats.h"
#include "float_formats.h"
#include "k_formats.h"

namespace lb::kernels::LB_VARIANT {

template <class... Formats> struct format_list {
    // Calls `use` with a null pointer to the type's format. Returns false if it has none.
    template <class Use> static bool find(ggml_type type, Use use) {
        return ((type == Formats::type && (use(static_cast<Formats *>(nullptr)), true)) || ...);
    }
};

using formats = format_list<f32, f16, bf16, q4_0, q5_0, q5_1, q8_0, mxfp4, iq4_nl, iq4_xs, q2_k, q3_k, q4_k, q5_k, q6_k,
                            iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s>;

// An encoder always multiplies many tokens, and a little more rounding barely changes its output. For an encoder's weights,
// these faster formats take precedence.
using encoder_formats = format_list<as_words<GGML_TYPE_F16>, as_words<GGML_TYPE_BF16>, coarse_q8_0>;

} // namespace lb::kernels::LB_VARIANT
