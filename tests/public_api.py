"""The public surface, as lines to compare. `make api` writes them."""

import inspect
import re

import llamabind as lb
from llamabind import samplers, server, testing
from llamabind.backend.detokenizer import Detokenizer
from llamabind.cli import main
from llamabind.core.loading import LoadOptions
from llamabind.core.memory import Memory
from llamabind.engine.isolation.engine import EngineOptions
from llamabind.engine.requests import keywords
from llamabind.server import create_app
from tests.support import ROOT

SNAPSHOT = ROOT / "tests" / "fixtures" / "api.txt"
KEYWORDS = vars(keywords) | {"EngineOptions": EngineOptions, "LoadOptions": LoadOptions}
MADE_FOR_YOU = (
    lb.Context,
    lb.Sampler,
    lb.Generation,
    Memory,
    Detokenizer,
    testing.ScriptedEngine,
    testing.ScriptedRequest,
)


def things():
    """Each public name with its object, and whether it is a member of the one before."""
    named = [(f"lb.{name}", getattr(lb, name)) for name in lb.__all__] + [
        ("Context.memory", Memory),
        ("Model.detokenizer()", Detokenizer),
    ]
    named += [(f"samplers.{name}", getattr(samplers, name)) for name in samplers.__all__]
    named += [(f"server.{name}", getattr(server, name)) for name in server.__all__]
    named += [(f"testing.{name}", getattr(testing, name)) for name in testing.__all__]
    for name, thing in named:
        yield name, thing, False
        if isinstance(thing, type) and not issubclass(
            thing, BaseException | tuple | testing.ScriptedEngine
        ):
            for member in dir(thing):
                value = inspect.getattr_static(thing, member)
                if member[0] != "_" and (inspect.isfunction(value) or isinstance(value, property)):
                    yield f"{name}.{member}", value, True


def parameters(thing):
    """With no annotations, and with `**options` spelt out. None for what is not called."""
    if (
        not callable(thing)
        or thing in MADE_FOR_YOU
        or (isinstance(thing, type) and issubclass(thing, BaseException))
    ):
        return None
    found = []
    for p in inspect.signature(thing).parameters.values():
        if p.kind == p.VAR_KEYWORD and "Unpack" in str(p.annotation):
            keys = KEYWORDS[
                re.search(r"(\w+(?:Options|Keywords))", str(p.annotation))[1]
            ].__annotations__
            found += [inspect.Parameter(key, p.KEYWORD_ONLY, default=...) for key in keys]
        elif p.name != "self":
            found.append(p.replace(annotation=p.empty))
    return found


def lines():
    """One for each fact, so that an addition changes none of them."""
    for name, thing, _ in things():
        bases = [
            b.__name__
            for b in getattr(thing, "__mro__", ())[1:-3]
            if issubclass(thing, BaseException)
        ]
        yield from [name, *(f"{name} is {base}" for base in bases)]
        for i, p in enumerate(parameters(thing) or ()):
            yield f"{name}({'*' if p.kind == p.KEYWORD_ONLY else i}: {p})".replace(
                "Ellipsis", "..."
            )
    for name, command in main.commands.items():
        for parameter in command.params:
            yield from (
                f"llamabind {name} {flag}" for flag in parameter.opts + parameter.secondary_opts
            )
    app = create_app({"m": "m.gguf"})
    for route in [*app.routes, *app.router.default.routes]:
        yield f"{min(route.methods)} {route.path}"


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(set(lines()))))
