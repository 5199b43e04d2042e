"""A protocol's options as requests. They may hold more than `Engine`'s keywords do."""

from dataclasses import replace
from typing import Any, Literal

from llamabind.engine.dispatcher import Dispatcher
from llamabind.engine.requests import sampling_fields
from llamabind.engine.requests.request import Request

MAX_GENERATIONS = 64  # in one call
Method = Literal["chat", "generate"]


def requests_for(
    dispatcher: Dispatcher, method: Method, prompts: list[Any], options: dict[str, Any]
) -> list[Request]:
    """A request for each prompt. The options, which can be slow to check, are checked once."""
    parse_special, tuned = options.pop("parse_special", None), options.pop("tuning", {})
    suffix = options.pop("suffix", None)
    sampling_fields.build(tuned, 1, 0)
    if method == "chat":
        first = dispatcher.chat_request(prompts[0], options)
    else:
        first = dispatcher.generate_request(prompts[0], options, parse_special, suffix)
    first.options.tuning, first.options.may_skip_thinking = tuned, True
    seeded = "seed" in options | dispatcher.defaults.keywords
    return [first] + [
        replace(first, prompt=dispatcher.check_prompt(prompt)).variant(
            0 if seeded else MAX_GENERATIONS * i
        )
        for i, prompt in enumerate(prompts[1:], 1)
    ]
