// In front of upstream's template parser. Its `continue` and `break` are exceptions, which lose what
// the `if` around them has printed. In a loop's body, each `if` becomes one that returns that text
// first, and is followed by a statement that throws the exception again.
#include <exception>
#include <utility>

#include "jinja/runtime.h"

namespace jinja {

inline thread_local std::exception_ptr lb_signal;

struct lb_if_in_loop : if_statement {
    explicit lb_if_in_loop(if_statement & plain) :
        if_statement(std::move(plain.test), std::move(plain.body), std::move(plain.alternate)) {
        pos = plain.pos;
        for (statements * branch : {&body, &alternate}) {
            for (statement_ptr & inner : *branch) {
                replace(inner);
            }
        }
    }

    static bool replace(statement_ptr & node) {
        if (if_statement * plain = cast_stmt<if_statement>(node)) {
            node = std::make_unique<lb_if_in_loop>(*plain);
            return true;
        }
        return false;
    }

    value execute_impl(context & ctx) const override {
        auto printed = mk_val<value_array>();
        for (const statement_ptr & inner : test->execute(ctx)->as_bool() ? body : alternate) {
            try {
                printed->push_back(inner->execute(ctx));
            } catch (const continue_statement::signal &) {
                lb_signal = std::current_exception();
            } catch (const break_statement::signal &) {
                lb_signal = std::current_exception();
            }
            if (lb_signal) {
                break;
            }
        }
        value_string text = mk_val<value_string>();
        gather_string_parts_recursive(printed, text);
        return text;
    }
};

struct lb_resume_signal : noop_statement {
    value execute_impl(context & ctx) const override {
        if (lb_signal) {
            std::rethrow_exception(std::exchange(lb_signal, nullptr));
        }
        return noop_statement::execute_impl(ctx);
    }
};

struct lb_for_statement : for_statement {
    lb_for_statement(statement_ptr && variable, statement_ptr && items, statements && given, statements && otherwise) :
        for_statement(std::move(variable), std::move(items), {}, std::move(otherwise)) {
        for (statement_ptr & node : given) {
            const bool is_if = lb_if_in_loop::replace(node);
            body.push_back(std::move(node));
            if (is_if) {
                body.push_back(std::make_unique<lb_resume_signal>());
            }
        }
    }
};

} // namespace jinja

#define for_statement lb_for_statement
