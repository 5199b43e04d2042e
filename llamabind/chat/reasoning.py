"""Decides whether the model reasons, and for how long. Both the prompt and the `AnswerPlan` follow this."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from llamabind import checks
from llamabind.backend.template import Template
from llamabind.chat.settings import ChatSettings
from llamabind.errors import InvalidInputError

# The `thinking` value that stands in for each effort when the template does not read `reasoning_effort`.
EFFORTS: dict[str, bool | int] = {"none": False, "minimal": 128, "low": 1024, "medium": 4096}
EFFORTS |= dict.fromkeys(("high", "xhigh", "max"), True)


class Thinking(NamedTuple):
    """What a request's keywords mean for reasoning on one template."""

    wish: bool | int | None  # On, off, or a budget of tokens. None lets the model decide.
    # What `thinking` itself asked for. It is an error if the template cannot do this, whereas an effort is only a
    # hint.
    required: bool | int
    arguments: dict[str, Any]  # the template's variables, including the effort


def resolve(options: ChatSettings, template: Template) -> Thinking:
    wish, effort, arguments = options.thinking, options.reasoning_effort, options.template_args
    reads_effort = template.reads("reasoning_effort")
    if effort and reads_effort:
        arguments = {"reasoning_effort": template.nearest_effort(effort)} | arguments
    if wish is None and effort == "none":
        wish = False
    elif (wish is None or wish is True) and effort and not reads_effort:
        wish = EFFORTS[effort] or True
    elif wish is None and options.forced_tools and "reasoning_effort" not in arguments:
        wish = False  # a forced call starts at once, unless reasoning was asked for
    return Thinking(wish, options.thinking or False, arguments)


def template_arguments(options: ChatSettings, template: Template) -> dict[str, Any]:
    wish, _, arguments = resolve(options, template)
    return {"thinking": wish is None or bool(wish), "arguments": arguments}


def with_one_switch(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords with `template_args["enable_thinking"]` moved to `thinking`."""
    arguments = keywords.get("template_args")
    if not (isinstance(arguments, Mapping) and "enable_thinking" in arguments):
        return keywords
    if "thinking" in keywords:
        raise InvalidInputError(
            "thinking cannot be combined with template_args['enable_thinking']. Leave one out."
        )
    arguments = dict(arguments)
    switch = checks.flag("enable_thinking", arguments.pop("enable_thinking"))
    return keywords | {"thinking": switch, "template_args": arguments}


def without_overridden(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults without the reasoning settings that the request overrides, under any of their names."""
    arguments = own.get("template_args")
    given = {*own, *(arguments if isinstance(arguments, Mapping) else ())}
    if not given & {"thinking", "reasoning_effort"}:
        return defaults
    # A request that only turns reasoning on keeps the default effort.
    is_on = isinstance(wish := own.get("thinking"), int) and wish > 0  # it is not validated yet
    keeps_effort = is_on and "reasoning_effort" not in given

    def kept(values: Mapping[str, Any]) -> dict[str, Any]:
        has_effort = keeps_effort and values.get("reasoning_effort") != "none"
        dropped = ("thinking",) if has_effort else ("thinking", "reasoning_effort")
        return {name: value for name, value in values.items() if name not in dropped}

    return kept(defaults) | {"template_args": kept(defaults.get("template_args", {}))}
