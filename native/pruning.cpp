#include "pruning.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <unordered_set>
#include <vector>

namespace {

constexpr int max_length = 3; // characters; they fit in 64 bits

// The first few complete characters of a candidate's text.
struct token_prefix {
    size_t   index;
    uint64_t characters     = 0;
    int      length         = 0;
    bool     is_whole_token = false;
    uint8_t  lead           = 0;     // the text's first byte, if that is the lead byte of a multi-byte character
    bool     is_lead        = false; // whether that byte is all of the text

    uint64_t first(int n) const { return characters >> 21 * (length - n); }
};

token_prefix prefix_of(const llama_vocab * vocab, llama_token token, size_t index) {
    token_prefix  found{index};
    char          text[128];
    const int32_t size = llama_vocab_is_eog(vocab, token) ? 0 : llama_token_to_piece(vocab, token, text, sizeof text, 0, true);
    if (size > 0 && uint8_t(text[0]) >= 0xC2) {
        found.lead    = uint8_t(text[0]);
        found.is_lead = size == 1;
    }
    for (int32_t at = 0; at < size && found.length < max_length;) {
        const auto lead  = uint8_t(text[at]);
        const int  bytes = lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
        if (!lead || !bytes || at + bytes > size) {
            break;
        }
        uint32_t character = bytes == 1 ? lead : lead & (0xFF >> (bytes + 1));
        for (int i = 1; i < bytes; i++) {
            if ((text[at + i] & 0xC0) != 0x80) {
                return found;
            }
            character = character << 6 | (text[at + i] & 0x3F);
        }
        at += bytes;
        found.characters = found.characters << 21 | character;
        found.length++;
        found.is_whole_token = at == size;
    }
    return found;
}

void apply_to(llama_sampler * grammar, const std::vector<token_prefix> & prefixes, llama_token_data_array & array) {
    std::vector<llama_token_data> some;
    for (const token_prefix & prefix : prefixes) {
        some.push_back(array.data[prefix.index]);
    }
    llama_token_data_array part = {some.data(), some.size(), -1, false};
    llama_sampler_apply(grammar, &part);
    for (size_t i = 0; i < prefixes.size(); i++) {
        array.data[prefixes[i].index].logit = some[i].logit;
    }
}

// Most of a large vocabulary is in other scripts, whose thousands of characters begin with a few dozen bytes.
void drop_refused_leads(llama_sampler * grammar, std::vector<token_prefix> & undecided, llama_token_data_array & array) {
    std::vector<token_prefix> leads;
    std::copy_if(undecided.begin(), undecided.end(), std::back_inserter(leads),
                 [&](const token_prefix & prefix) { return prefix.is_lead && array.data[prefix.index].logit > -INFINITY; });
    apply_to(grammar, leads, array);
    bool is_refused[256] = {};
    for (const token_prefix & prefix : leads) {
        is_refused[prefix.lead] = array.data[prefix.index].logit == -INFINITY;
    }
    for (const token_prefix & prefix : undecided) {
        if (is_refused[prefix.lead]) {
            array.data[prefix.index].logit = -INFINITY;
        }
    }
    undecided.erase(std::remove_if(undecided.begin(), undecided.end(), [&](const token_prefix & prefix) { return is_refused[prefix.lead]; }), undecided.end());
}

// Within a string, say, a grammar allows nearly everything, and there is nothing to prune.
bool allows_most(llama_sampler * grammar, const llama_token_data_array & array) {
    constexpr size_t              count = 32;
    std::vector<llama_token_data> some;
    for (size_t i = 0; i < count; i++) {
        some.push_back(array.data[i * array.size / count]);
    }
    llama_token_data_array part = {some.data(), some.size(), -1, false};
    llama_sampler_apply(grammar, &part);
    return size_t(std::count_if(some.begin(), some.end(), [](const auto & c) { return c.logit > -INFINITY; })) > count / 2;
}

} // namespace

namespace lb {

pruning pruning_for(std::string_view gbnf) {
    char closer = 0; // the character that closes the current literal, class or comment
    for (size_t i = 0; i < gbnf.size(); i++) {
        const char c = gbnf[i];
        if (!closer) {
            if (c == '<') {
                return pruning::none;
            }
            closer = c == '"' ? '"' : c == '[' ? ']' : c == '#' ? '\n' : 0;
        } else if (c == closer || (c == '\r' && closer == '\n')) {
            closer = 0;
        } else if (c == '\\' && closer != '\n') {
            i++;
        }
    }
    // Upstream refuses a lone lead byte if a negated class excludes any character that begins with it.
    return gbnf.find("[^") == gbnf.npos ? pruning::by_bytes : pruning::by_characters;
}

void apply_shortest_first(llama_sampler * grammar, pruning way, const llama_vocab * vocab, llama_token_data_array & array) {
    if (allows_most(grammar, array)) {
        return llama_sampler_apply(grammar, &array);
    }
    std::vector<token_prefix> undecided;
    undecided.reserve(array.size);
    for (size_t i = 0; i < array.size; i++) {
        undecided.push_back(prefix_of(vocab, array.data[i].id, i));
    }
    if (way == pruning::by_bytes) {
        drop_refused_leads(grammar, undecided, array);
    }
    for (int length = 1; length <= max_length; length++) {
        const auto                is_due = [&](const token_prefix & prefix) { return prefix.is_whole_token && prefix.length == length; };
        std::vector<token_prefix> due;
        for (const token_prefix & prefix : undecided) {
            if (is_due(prefix) && array.data[prefix.index].logit > -INFINITY) {
                due.push_back(prefix);
            }
        }
        apply_to(grammar, due, array);

        std::unordered_set<uint64_t> refused;
        for (const token_prefix & prefix : due) {
            if (array.data[prefix.index].logit == -INFINITY) {
                refused.insert(prefix.characters);
            }
        }
        size_t kept = 0;
        for (const token_prefix & prefix : undecided) {
            if (prefix.length >= length && refused.count(prefix.first(length))) {
                array.data[prefix.index].logit = -INFINITY;
            } else if (!is_due(prefix)) {
                undecided[kept++] = prefix;
            }
        }
        undecided.resize(kept);
    }
    apply_to(grammar, undecided, array);
}

} // namespace lb
