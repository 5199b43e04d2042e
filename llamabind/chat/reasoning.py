"""Whether a request's answer reasons, and what its template is told about that."""

from typing import Any

from llamabind.backend.template import Template
from llamabind.chat.settings import ChatSettings


def template_arguments(options: ChatSettings, template: Template) -> dict[str, Any]:
    # A forced call starts at once, unless reasoning was asked for.
    thinking = not options.forced_tools if options.thinking is None else bool(options.thinking)
    arguments, effort = options.template_args, options.reasoning_effort
    if effort and options.thinking is None:
        thinking = effort != "none"
    if effort and template.reads("reasoning_effort"):
        arguments = {"reasoning_effort": template.nearest_effort(effort)} | arguments
    return {"thinking": thinking, "arguments": arguments}
