// Upstream's chat templates and reply parsers.
#include "chat.h"

#include <algorithm>

#include "budget.h"
#include "guard.h"
#include "jinja/lexer.h"
#include "json-schema-to-grammar.h"
#include "sampling.h"

struct lb_templates {
    common_chat_templates_ptr raw;
    const llama_vocab *       vocab;
};

struct lb_parser {
    common_chat_parser_params params;
};

namespace {

// Templates and parsers recurse on their input, and so can the tokenizer (see vocab.cpp).
size_t stack_for(size_t bytes) { return 2 * lb::budget::max_stack + std::min<size_t>(bytes, 250'000) * 4096; }

// Some templates scan the whole chat for each message, and take seconds over a thousand.
constexpr int template_ms = 20'000;

void run_template(std::string_view input, const char * advice, const int32_t * stop, const std::function<void()> & body) {
    lb::budget budget(template_ms, "running the template", advice, stop);
    lb::on_stack(stack_for(input.size()), [&] { budget.run(body); });
}

common_chat_templates_inputs read_inputs(const common_json & request) {
    common_chat_templates_inputs inputs;
    inputs.messages            = common_chat_msgs_parse_oaicompat(request.at("messages"));
    inputs.tools               = common_chat_tools_parse_oaicompat(request.at("tools"));
    inputs.tool_choice         = request.at("forced").get<bool>() ? COMMON_CHAT_TOOL_CHOICE_REQUIRED : COMMON_CHAT_TOOL_CHOICE_AUTO;
    inputs.parallel_tool_calls = request.at("parallel").get<bool>();
    inputs.json_schema         = request.at("schema").get<std::string>();
    inputs.enable_thinking     = request.at("thinking").get<bool>();
    inputs.reasoning_format    = COMMON_REASONING_FORMAT_DEEPSEEK; // this format separates the reasoning from the content
    if (request.at("continue").get<bool>()) {
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
        inputs.add_generation_prompt  = false;
    }
    for (const auto & [key, value] : request.at("arguments").items()) {
        inputs.chat_template_kwargs[key] = value.dump();
    }
    return inputs;
}

// A grammar that allows only tool calls. Upstream's grammar for a required call allows any amount of prose before it.
std::string calls_grammar(common_peg_arena parser) {
    bool found = false;
    for (size_t id = 0; id < parser.size(); id++) {
        if (auto * rule = std::get_if<common_peg_rule_parser>(&parser.get(id)); rule && rule->trigger) {
            rule->start = COMMON_PEG_INVALID_PARSER_ID; // do not scan for it
            found       = true;
        }
    }
    return found ? build_grammar([&](const common_grammar_builder & builder) { parser.build_grammar(builder, true); }) : "";
}

common_json describe(const lb_templates & templates, const common_chat_params & chat) {
    common_params_sampling sampling;
    sampling.grammar_lazy = chat.grammar_lazy && !chat.grammar.empty();
    common_sampling_add_preserved_tokens(sampling, templates.vocab, chat.preserved_tokens);
    common_sampling_add_grammar_triggers(sampling, templates.vocab, chat.grammar_triggers);

    auto patterns = common_json::array(), triggers = common_json::array(), preserved = common_json::array();
    for (const auto & trigger : sampling.grammar_triggers) {
        if (!sampling.grammar_lazy) {
            break;
        } else if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) {
            triggers.push_back(trigger.token);
        } else if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
            patterns.push_back(regex_escape(trigger.value));
        } else {
            patterns.push_back(trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN ? trigger.value : "^" + trigger.value + "$");
        }
    }
    for (const llama_token token : sampling.preserved_tokens) {
        preserved.push_back(token);
    }
    auto call_tags = common_json::array();
    for (const auto & trigger : chat.grammar_triggers) {
        if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_WORD) {
            call_tags.push_back(trigger.value);
        }
    }
    const std::string calls = calls_grammar(chat.parser);
    return {
        {"opening", chat.generation_prompt},
        {"think_start", chat.thinking_start_tag},
        {"think_ends", chat.thinking_end_tags},
        {"thinks", chat.supports_thinking},
        {"stops", chat.additional_stops},
        {"preserved", preserved},
        {"grammar", chat.grammar},
        {"trigger_patterns", patterns},
        {"trigger_tokens", triggers},
        {"calls_grammar", calls},
        {"call_tags", call_tags},
    };
}

} // namespace

lb_fields lb_template_variables(const char * source) {
    lb::fields out;
    lb::guard([&] {
        const auto tokens = jinja::lexer().tokenize(source).tokens;
        for (size_t i = 1; i < tokens.size(); i++) {
            if (tokens[i].t == jinja::token::identifier && tokens[i - 1].t != jinja::token::dot) {
                out.add(tokens[i].value);
            }
        }
    });
    return out;
}

lb_templates * lb_templates_new(const llama_model * model, const char * source, const int32_t * stop) {
    return lb::guard_new([&] {
        common_chat_templates_ptr raw;
        run_template(source, "Look for an endless loop or macro", stop, [&] { raw = common_chat_templates_init(model, source); });
        return new lb_templates{std::move(raw), llama_model_get_vocab(model)};
    }, LB_INVALID);
}

void lb_templates_free(lb_templates * templates) { delete templates; }

lb_parser * lb_render(const lb_templates * templates, const char * request, const int32_t * stop, lb_fields * out) {
    return lb::guard_new([&] {
        auto               parser = std::make_unique<lb_parser>();
        common_chat_params chat;
        std::string        format;
        run_template(request, "Send fewer messages, or simpler tools and template_args.", stop, [&] {
            chat   = common_chat_templates_apply(templates->raw.get(), read_inputs(common_json::parse(request)));
            format = describe(*templates, chat).dump();
            parser->params.format            = chat.format;
            parser->params.generation_prompt = common_chat_input_tokenize(templates->vocab, chat.generation_prompt);
            parser->params.parser            = std::move(chat.parser);
        });
        lb::fields fields;
        fields.add(format);
        for (const auto & part : chat.prompt.parts) {
            fields.add(char(part.is_input) + part.text);
        }
        *out = fields;
        return parser.release();
    }, LB_INVALID);
}

void lb_parser_free(lb_parser * parser) { delete parser; }

int32_t lb_parse(const lb_parser * parser, const char * text, const llama_token * tokens, size_t size, bool partial,
                 lb_fields * out) {
    return lb::guard([&] {
        common_chat_input input;
        input.text.assign(text, size);
        input.tokens.assign(tokens, tokens + size);
        common_chat_msg message;
        const auto      parse = [&] { message = common_chat_parse(input, partial, parser->params); };
        // Only brackets make the parser recurse deeply, and starting a thread for every token would cost more than the
        // parsing.
        const size_t brackets = std::count_if(text, text + size, [](char c) { return c == '[' || c == '{'; });
        brackets < 16 ? parse() : lb::on_stack(stack_for(brackets * 4), parse);

        lb::fields fields;
        fields.add(message.content).add(message.reasoning_content);
        for (const auto & call : message.tool_calls) {
            fields.add(call.id).add(call.name).add(call.arguments);
        }
        *out = fields;
    });
}
