"""An engine's `defaults`, which a request's own keywords override."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from llamabind import checks, keyword_hints
from llamabind.chat import reasoning
from llamabind.engine.requests.keywords import CUTOFFS, ChatOptions
from llamabind.engine.requests.options import Options
from llamabind.errors import InvalidInputError, WrongTypeError

Keywords = dict[str, Any]
_LISTS = ("stop", "choices", "tools", "sampler", "dry_sequence_breakers")


def snapshot(keywords: Mapping[str, Any]) -> Keywords:
    """Copy the keywords that are not None. Iterators become lists, so that they can be reused."""

    def copy(name: str, value: Any) -> Any:
        if name in _LISTS and isinstance(value, Iterable) and not isinstance(value, str):
            return checks.items(name, value, "values")
        return value.copy() if isinstance(value, dict) else value

    return {name: copy(name, value) for name, value in keywords.items() if value is not None}


class Defaults:
    """Keywords for every request."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise checks.wrong_type("defaults", given, "a dict of chat's keywords")
        given = given or {}
        for name in given.keys() - ChatOptions.__annotations__.keys():
            error = keyword_hints.unknown(str(name), ChatOptions.__annotations__)
            raise WrongTypeError(f"The engine's defaults are invalid. {error}")
        self.keywords = reasoning.with_one_switch(snapshot(given))

    def apply(
        self, own: Mapping[str, Any], allowed: Any, check: Callable[[Keywords], Options]
    ) -> tuple[Keywords, Options]:
        """Merge and check a request's keywords. A default that conflicts with them is ignored."""
        keywords = reasoning.with_one_switch(snapshot(own))
        defaults = reasoning.without_overridden(self.keywords, keywords)
        if isinstance(arguments := keywords.get("template_args"), Mapping):
            keywords["template_args"] = {**defaults.get("template_args", {}), **arguments}
        # `ChatOptions` declares each keyword before those that depend on it, so keep its order.
        extra = {
            name: defaults[name]
            for name in allowed.__annotations__
            if name in defaults and name not in keywords
        }
        if keywords.keys() & {*CUTOFFS, "xtc_probability"}:
            extra.pop("mirostat", None)  # it would replace the steps that the request asks for
        try:
            return keywords | extra, check(keywords | extra)
        except InvalidInputError:
            if not extra:
                raise
        if "tool_choice" in keywords and "tools" in extra:  # it names one of them
            keywords["tools"] = extra.pop("tools")
        options = check(keywords)
        for name, value in extra.items():
            with contextlib.suppress(InvalidInputError):
                options = check(keywords | {name: value})
                keywords[name] = value
        return keywords, options
