// A chain of llama.cpp's samplers. We run its steps one at a time, so that none receives input that would make it abort.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "budget.h"
#include "guard.h"
#include "llama-cpp.h"
#include "logits.h"
#include "pruning.h"

namespace {

constexpr size_t max_shortlist = 1024; // above this, using the whole vocabulary is just as fast
constexpr size_t grammar_spare = 64;   // extra candidates, for a grammar to refuse
constexpr size_t max_infill    = 3000; // candidates; the infill sampler compares every pair of them
constexpr int    token_ms      = 500;  // for all grammars over one token, while other requests wait
constexpr int    compile_ms    = 800;

struct step {
    llama_sampler_ptr        native;
    lb_step_kind             kind;
    size_t                   reach;
    std::vector<llama_token> listed;
    lb_logits_callback       callback;
    llama_sampler_ptr        initial  = nullptr; // the grammar's initial state; upstream's reset would compile it again
    bool                     lazy     = false;
    lb::pruning              pruning  = lb::pruning::none;
    bool                     recurses = false;   // a trigger pattern has a repetition, which std::regex matches by recursion

    void reset() {
        if (initial) {
            native.reset(llama_sampler_clone(initial.get()));
        } else if (native) {
            llama_sampler_reset(native.get());
        }
    }
};

lb::budget token_budget() {
    return {token_ms, "the grammar's work for one token",
            "Make the alternatives of its rules, or of a tool's anyOf, begin differently, and keep trigger patterns simple."};
}

bool permits(llama_sampler * grammar, llama_token token, lb::budget & budget) {
    llama_token_data       candidate = {token, 0, 0};
    llama_token_data_array one       = {&candidate, 1, -1, false};
    budget.run([&] { llama_sampler_apply(grammar, &one); });
    return candidate.logit == 0;
}

// Drops what a step ruled out. Later steps turn infinities into NaN.
void drop_impossible(llama_token_data_array & array) {
    const auto end = std::remove_if(array.data, array.data + array.size, [](const llama_token_data & candidate) {
        if (!(candidate.logit < INFINITY)) {
            throw lb::failure(LB_INVALID, "a sampler step made a logit NaN or infinite. Use less extreme sampling settings.");
        }
        return candidate.logit == -INFINITY;
    });
    array.size = end - array.data;
}

// Upstream looks for each biased token among all candidates, unless they are the whole vocabulary in order.
void add_biases(llama_sampler * biases, llama_token_data_array & array, int32_t n_vocab) {
    std::vector<llama_token_data> zeros(n_vocab);
    for (llama_token token = 0; token < n_vocab; token++) {
        zeros[token].id = token;
    }
    llama_token_data_array all = {zeros.data(), zeros.size(), -1, false};
    llama_sampler_apply(biases, &all);
    std::for_each_n(array.data, array.size, [&](auto & c) { c.logit += zeros[c.id].logit; });
    array.sorted = false;
}

void accept_in_grammar(step & grammar, llama_token token, lb::budget & budget) {
    const auto accept = [&] { budget.run([&] { llama_sampler_accept(grammar.native.get(), token); }); };
    try {
        grammar.recurses ? lb::on_stack(2 * lb::budget::max_stack, accept) : accept();
    } catch (...) {
        // A grammar that has thrown aborts on its next use. The exception is one that has no trigger and only ran out of
        // time, whose state is unchanged.
        if (grammar.lazy || !budget.spent()) {
            grammar.reset();
        }
        throw;
    }
}

} // namespace

struct lb_sampler {
    const llama_vocab *           vocab;
    std::vector<step>             steps;
    std::vector<llama_token>      history;
    std::vector<llama_token_data> candidates;
    std::string                   error;

    void apply(const step & step, llama_token_data_array & array, bool grammar, lb::budget & budget) const {
        const int32_t n_vocab = llama_vocab_n_tokens(vocab);
        if (step.callback) {
            std::vector<float> row(n_vocab, -INFINITY);
            std::for_each_n(array.data, array.size, [&](const auto & c) { row[c.id] = c.logit; });
            if (!step.callback(history.data(), history.size(), row.data())) {
                throw lb::failure(LB_INVALID, "a Python sampler step raised an exception");
            }
            std::for_each_n(array.data, array.size, [&](auto & c) { c.logit = row[c.id]; });
            array.sorted = false;
        } else if (step.kind == LB_STEP_GRAMMAR) {
            if (grammar && step.pruning != lb::pruning::none && array.size > 2 * max_shortlist) {
                budget.run([&] { lb::apply_shortest_first(step.native.get(), step.pruning, vocab, array); });
            } else if (grammar && array.size) {
                budget.run([&] { llama_sampler_apply(step.native.get(), &array); });
            }
        } else if (step.kind == LB_STEP_LISTED && step.listed.size() * uint64_t(array.size) > 8 * uint64_t(n_vocab)) {
            add_biases(step.native.get(), array, n_vocab);
        } else if (array.size > max_infill && std::strcmp(llama_sampler_name(step.native.get()), "infill") == 0) {
            throw lb::failure(LB_INVALID, "Infill takes at most " + std::to_string(max_infill) + " candidates. Put TopK before it.");
        } else if (array.size) {
            llama_sampler_apply(step.native.get(), &array);
        }
        if (array.selected < 0) {
            drop_impossible(array);
        }
    }

    // Runs the steps that precede a top-k on a shortlist that is certain to contain its result: the tokens whose logits
    // those steps change, and the best k of the rest. Returns how many steps ran, or -1 if the whole vocabulary is needed.
    int run_on_shortlist(const lb_sample_request & request, const float * logits, int32_t n, llama_token_data_array & array,
                         lb::budget & budget) {
        std::vector<llama_token> changed;
        size_t                   spare = 0;
        auto                     top   = steps.begin();
        for (; top != steps.end() && top->kind != LB_STEP_TOP; ++top) {
            if (top->kind == LB_STEP_OTHER) {
                return -1;
            } else if (top->kind == LB_STEP_RECENT) {
                changed.insert(changed.end(), history.end() - std::min(top->reach, history.size()), history.end());
            } else if (top->kind == LB_STEP_GRAMMAR && request.grammar) {
                spare = grammar_spare;
            }
            changed.insert(changed.end(), top->listed.begin(), top->listed.end());
        }
        std::sort(changed.begin(), changed.end());
        changed.erase(std::unique(changed.begin(), changed.end()), changed.end());
        if (top == steps.end() || top->reach + changed.size() > max_shortlist) {
            return -1;
        }
        const auto is_changed = [&](const llama_token_data & c) { return std::binary_search(changed.begin(), changed.end(), c.id); };
        lb::top_tokens(logits, n, request.mask, top->reach + changed.size() + spare, candidates);
        candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_changed), candidates.end());
        for (const llama_token token : changed) {
            if (token < n && lb::allowed(request.mask, token)) {
                candidates.push_back({token, logits[token], 0});
            }
        }
        array = {candidates.data(), candidates.size(), -1, false};
        std::for_each(steps.begin(), top, [&](const step & step) { apply(step, array, request.grammar, budget); });
        const size_t left = array.size - std::count_if(array.data, array.data + array.size, is_changed);
        return spare && left < top->reach ? -1 : int(top - steps.begin());
    }

    llama_token choose(const lb_sample_request & request, const float * logits, int32_t n, lb::budget & budget) {
        llama_token_data_array array;
        int                    done = run_on_shortlist(request, logits, n, array, budget);
        if (done < 0) {
            candidates.clear();
            for (llama_token token = 0; token < n; token++) {
                if (logits[token] > -INFINITY && lb::allowed(request.mask, token)) {
                    candidates.push_back({token, logits[token], 0});
                }
            }
            array = {candidates.data(), candidates.size(), -1, false};
            done  = 0;
        }
        std::for_each(steps.begin() + done, steps.end(), [&](const step & step) { apply(step, array, request.grammar, budget); });
        if (array.selected < 0 || size_t(array.selected) >= array.size) {
            throw lb::failure(LB_INVALID, "sampling ruled out every token. Loosen the grammar, constraint or logit bias.");
        }
        return array.data[array.selected].id;
    }

    void accept(llama_token token, bool grammars, bool others, lb::budget & budget) {
        for (const step & step : steps) {
            if (grammars && step.kind == LB_STEP_GRAMMAR && !permits(step.native.get(), token, budget)) {
                throw lb::failure(LB_INVALID, "the grammar does not allow token " + std::to_string(token) + " here");
            }
        }
        for (step & step : steps) { // first, since only they can fail
            if (grammars && step.kind == LB_STEP_GRAMMAR) {
                accept_in_grammar(step, token, budget);
            }
        }
        for (const step & step : steps) {
            if (others && step.native && step.kind != LB_STEP_GRAMMAR) {
                llama_sampler_accept(step.native.get(), token);
            }
        }
        if (others) {
            history.push_back(token);
        }
    }
};

lb_sampler * lb_sampler_new(const llama_model * model) {
    return lb::guard_new([&] { return new lb_sampler{llama_model_get_vocab(model), {}, {}, {}, {}}; });
}

void lb_sampler_free(lb_sampler * sampler) { delete sampler; }

int32_t lb_sampler_add(lb_sampler * sampler, llama_sampler * native, lb_step_kind kind, int32_t reach,
                       const llama_token * listed) {
    llama_sampler_ptr owned(native);
    return lb::guard([&] {
        if (!owned) {
            throw lb::failure(LB_INVALID, "llama.cpp refused the sampler step");
        }
        sampler->steps.push_back({std::move(owned), kind, size_t(reach), {listed, listed + (listed ? reach : 0)}, nullptr});
    });
}

int32_t lb_sampler_add_callback(lb_sampler * sampler, lb_logits_callback callback) {
    return lb::guard([&] { sampler->steps.push_back({nullptr, LB_STEP_OTHER, 0, {}, callback}); });
}

int32_t lb_sampler_add_grammar(lb_sampler * sampler, const char * gbnf, const char * root, const char ** patterns,
                               size_t n_patterns, const llama_token * tokens, size_t n_tokens) {
    return lb::guard([&] {
        llama_sampler_ptr grammar;
        lb::budget        budget(compile_ms, "compiling the grammar", "Give it fewer alternatives and repetitions.");
        const auto        compile = [&] {
            grammar.reset(n_patterns || n_tokens
                ? llama_sampler_init_grammar_lazy_patterns(sampler->vocab, gbnf, root, patterns, n_patterns, tokens, n_tokens)
                : llama_sampler_init_grammar(sampler->vocab, gbnf, root));
        };
        lb::on_stack(256 << 20, [&] { budget.run(compile); }); // it follows chains of rules recursively
        if (!grammar) {
            throw lb::failure(LB_INVALID, "");
        }
        step added = {llama_sampler_ptr(llama_sampler_clone(grammar.get())), LB_STEP_GRAMMAR, 0, {}, nullptr};
        added.initial  = std::move(grammar);
        added.lazy     = n_patterns || n_tokens;
        added.pruning  = lb::pruning_for(gbnf);
        added.recurses = std::any_of(patterns, patterns + n_patterns, [](const char * pattern) { return std::strpbrk(pattern, "*+{"); });
        sampler->steps.push_back(std::move(added));
    }, LB_INVALID);
}

int32_t lb_sampler_accept(lb_sampler * sampler, const llama_token * tokens, size_t n, bool grammars, bool others) {
    return lb::guard([&] {
        std::for_each_n(tokens, n, [&](llama_token token) {
            lb::budget budget = token_budget();
            sampler->accept(token, grammars, others, budget);
        });
    }, LB_INVALID);
}

int32_t lb_sampler_allowed(lb_sampler * sampler, uint8_t * mask) {
    return lb::guard([&] {
        sampler->candidates.clear();
        for (llama_token token = 0; token < llama_vocab_n_tokens(sampler->vocab); token++) {
            sampler->candidates.push_back({token, 0, 0});
        }
        llama_token_data_array array  = {sampler->candidates.data(), sampler->candidates.size(), -1, false};
        lb::budget             budget = token_budget();
        for (const step & step : sampler->steps) {
            if (step.kind == LB_STEP_GRAMMAR) {
                sampler->apply(step, array, true, budget);
            }
        }
        std::for_each_n(array.data, array.size, [&](const auto & c) { mask[c.id / 8] |= 1 << c.id % 8; });
    }, LB_INVALID);
}

int32_t lb_sampler_copy(lb_sampler * to, const lb_sampler * from) {
    return lb::guard([&] {
        to->history = from->history;
        for (size_t i = 0; i < to->steps.size(); i++) {
            if (const llama_sampler * native = from->steps.at(i).native.get()) {
                to->steps[i].native.reset(llama_sampler_clone(native));
            }
        }
    });
}

int32_t lb_sampler_reset(lb_sampler * sampler) {
    return lb::guard([&] {
        sampler->history.clear();
        for (step & step : sampler->steps) {
            step.reset();
        }
    });
}

int32_t lb_sampler_reset_grammars(lb_sampler * sampler) {
    return lb::guard([&] {
        for (step & step : sampler->steps) {
            if (step.kind == LB_STEP_GRAMMAR) {
                step.reset();
            }
        }
    });
}

const char * lb_sampler_error(const lb_sampler * sampler) { return sampler->error.c_str(); }

void lb_sample_from(lb_sample_request * request, const float * logits, int32_t n) {
    request->status = lb::guard([&] {
        std::vector<llama_token_data> best;
        if (!logits || std::isnan(logits[0])) {
            throw lb::failure(LB_FAILED, "the model gave no usable logits; its weights may be damaged");
        }
        if (request->n_top >= 0 || !request->sampler) {
            lb::top_tokens(logits, n, nullptr, std::max(request->n_top, 1), best);
        }
        if (request->sampler) {
            lb::budget budget = token_budget();
            request->token       = request->sampler->choose(*request, logits, n, budget);
            request->sampler->accept(request->token, request->grammar, true, budget);
        } else if (request->token < 0) {
            request->token = best.at(0).id;
        }
        if (request->n_top >= 0) {
            const float shift = lb::log_normalizer(logits, n, best.at(0).logit);
            request->logprob     = logits[request->token] - shift;
            for (int32_t i = 0; i < request->n_top; i++) {
                request->top[i] = size_t(i) < best.size() ? lb_logprob{best[i].id, best[i].logit - shift} : lb_logprob{-1, 0};
            }
        }
    }, LB_INVALID);
    if (request->status != LB_OK && request->sampler) {
        request->sampler->error = lb_error();
    }
}
