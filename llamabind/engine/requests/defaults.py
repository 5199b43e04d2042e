"""An engine's `defaults`, which a request's own keywords override."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from llamabind import checks
from llamabind.engine.requests.keywords import ChatOptions
from llamabind.engine.requests.options import Options, refuse_unknown
from llamabind.errors import InvalidInputError, WrongTypeError

Keywords = dict[str, Any]


class Defaults:
    """Keywords for every request."""

    def __init__(self, given: object) -> None:
        if not isinstance(given, Mapping | None):
            raise checks.wrong_type("defaults", given, "a dict of chat's keywords")
        given = given or {}
        try:
            refuse_unknown(given, ChatOptions)
        except TypeError as error:
            raise WrongTypeError(f"The defaults are wrong. {error}") from None
        # In the order of `ChatOptions`, where what others depend on comes first.
        self.keywords: Keywords = {
            name: _copy(given[name])
            for name in ChatOptions.__annotations__
            if given.get(name) is not None
        }

    def apply(
        self, own: Mapping[str, Any], allowed: Any, check: Callable[[Keywords], Options]
    ) -> tuple[Keywords, Options]:
        """The keywords of a request, and their check. A default that contradicts its own is left out."""
        refuse_unknown(own, allowed)
        keywords = {name: value for name, value in own.items() if value is not None}
        extra = {
            name: value
            for name, value in self.keywords.items()
            if name in allowed.__annotations__ and name not in keywords
        }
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


def _copy(value: Any) -> Any:
    """Against later changes to a list or a dict. Types and functions stay themselves."""
    return value.copy() if isinstance(value, list | dict) else value
