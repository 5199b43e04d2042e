// Text to tokens and back.
#include <algorithm>
#include <cctype>
#include <vector>

#include "guard.h"

namespace {

// std::regex recurses for each character of a match, and uses up to this much stack per byte.
constexpr size_t stack_per_byte = 2048;
constexpr size_t max_run        = 20'000;  // characters of one class
constexpr size_t max_word       = 250'000; // bytes without a space
constexpr size_t inline_word    = 64;      // fits on any thread's stack

bool splits_with_regex(const llama_model * model) {
    if (llama_vocab_type(llama_model_get_vocab(model)) != LLAMA_VOCAB_TYPE_BPE) {
        return false;
    }
    // Upstream has hand-written splitters for these pre-tokenizers, but no call that says so. Any other is assumed to use
    // std::regex, and gets the limits.
    char name[32] = "";
    llama_model_meta_val_str(model, "tokenizer.ggml.pre", name, sizeof name);
    for (const std::string_view by_hand : {"gpt-2", "smollm", "llama-bpe", "llama3", "qwen2", "qwen35"}) {
        if (by_hand == name) {
            return false;
        }
    }
    return true;
}

// An upper bound on the bytes in any one match. Throws past the limits.
size_t longest_match(std::string_view text) {
    size_t longest = 0, word = 0, gap = 0, run = 0;
    int    previous = -1;
    for (const unsigned char c : text) {
        const bool ascii = c < 0x80, space = c == ' ' || (c >= '\t' && c <= '\r');
        const int  kind = !ascii ? 0 : space ? 1 : std::isalpha(c) ? 2 : std::isdigit(c) ? 3 : 4;
        run      = (kind == previous ? run : 0) + ((c & 0xC0) != 0x80);
        previous = kind;
        word     = space ? 0 : word + 1;
        gap      = space || !ascii ? gap + 1 : 0; // Unicode has spaces too
        longest  = std::max({longest, word, gap});
        if (run > max_run || longest > max_word) {
            throw lb::failure(LB_INVALID,
                "this model's tokenizer takes at most " + std::to_string(max_run) + " characters of one kind in a row, and " +
                std::to_string(max_word) + " bytes without a break. Shorten or break up the run.");
        }
    }
    return 2 * longest; // a word and the line breaks after it
}

const llama_vocab * vocabulary(const llama_model * model) {
    const llama_vocab * vocab = llama_model_get_vocab(model);
    if (llama_vocab_type(vocab) == LLAMA_VOCAB_TYPE_NONE) {
        throw lb::failure(LB_INVALID, "this model has no tokenizer. Work with token ids instead of text.");
    }
    return vocab;
}

} // namespace

int32_t lb_tokenize(const llama_model * model, const char * text, int32_t size, llama_token * tokens,
                    int32_t capacity, bool add_special, bool parse_special) {
    int32_t n = 0;
    lb::guard([&] {
        const llama_vocab * vocab = vocabulary(model);
        const auto tokenize = [&] { n = llama_tokenize(vocab, text, size, tokens, capacity, add_special, parse_special); };
        const size_t match = splits_with_regex(model) ? longest_match({text, size_t(size)}) : 0;
        if (match <= inline_word) {
            tokenize();
        } else {
            lb::on_stack((1 << 20) + match * stack_per_byte, tokenize);
        }
    }, LB_INVALID);
    return n;
}

int32_t lb_detokenize(const llama_model * model, const llama_token * tokens, int32_t n, char * text,
                      int32_t capacity, bool special) {
    int32_t size = 0;
    lb::guard([&] { size = llama_detokenize(vocabulary(model), tokens, n, text, capacity, false, special); });
    return size;
}

int32_t lb_pieces(const llama_model * model, lb_fields * pieces, int32_t * attributes) {
    return lb::guard([&] {
        const llama_vocab * vocab = vocabulary(model);
        lb::fields          out;
        std::vector<char>   piece(256);
        for (llama_token token = 0; token < llama_vocab_n_tokens(vocab); token++) {
            int32_t size;
            while ((size = llama_token_to_piece(vocab, token, piece.data(), int32_t(piece.size()), 0, true)) < 0) {
                piece.resize(-size);
            }
            out.add({piece.data(), size_t(size)});
            attributes[token] = llama_vocab_get_attr(vocab, token) | (llama_vocab_is_eog(vocab, token) ? LB_ATTR_EOG : 0);
        }
        *pieces = out;
    });
}
