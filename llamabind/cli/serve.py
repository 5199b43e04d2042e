"""`llamabind serve`."""

import contextlib
import json
import logging
import os
import re
from typing import Any

import click

from llamabind.cli.shared import MODEL_HELP, engine_options, given, is_loopback


@click.command("serve", epilog=MODEL_HELP)
@click.argument("models", nargs=-1, required=True, metavar="[NAME=]MODEL...")
@click.option(
    "--host",
    default="127.0.0.1",
    metavar="ADDRESS",
    show_default=True,
    help="The address to listen on.",
)
@click.option(
    "--port",
    default=8000,
    type=click.IntRange(0, 65535),
    metavar="PORT",
    show_default=True,
    help="The port to listen on.",
)
@click.option(
    "--api-key",
    multiple=True,
    envvar="LLAMABIND_API_KEY",
    metavar="KEY",
    help="A key that clients must send. Repeat it to accept several keys. It can also be set"
    " with LLAMABIND_API_KEY.",
)
@click.option(
    "--no-auth",
    is_flag=True,
    help="Listen on an address other than loopback without requiring an API key.",
)
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    help="Let web pages from this origin, such as https://app.example.com, call the server "
    "(CORS). Repeatable.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Accept requests for this host name, in addition to the local names. Repeatable.",
)
@click.option(
    "--isolated",
    is_flag=True,
    help="Run each model that generates text in a child process, so that a crash does not "
    "stop the server.",
)
@click.option(
    "--preload",
    multiple=True,
    metavar="NAME",
    help="Load this model before the server reports that it is ready. Repeatable. The "
    "default is the first model.",
)
@click.option(
    "--sha256",
    multiple=True,
    metavar="[NAME=]DIGEST",
    help="Check a model's weights against this SHA-256 digest before reporting ready. "
    "Without NAME, it applies to the first model. Repeatable.",
)
@click.option(
    "--projector",
    multiple=True,
    metavar="[NAME=]SOURCE",
    help="The projector (mmproj) for a model's images and audio. Without NAME, it applies to"
    " the first model. Repeatable.",
)
@click.option(
    "--memory-budget",
    type=click.IntRange(1),
    metavar="MIB",
    help="Unload models as needed to keep their total memory under this size.",
)
@click.option(
    "--idle-timeout",
    type=float,
    metavar="SECONDS",
    help="Unload a model that has not been used for this long.",
)
@click.option(
    "--max-requests",
    default=256,
    metavar="N",
    show_default=True,
    help="The number of open requests allowed for each model. Further requests get status 429.",
)
@click.option(
    "--strict",
    is_flag=True,
    help="Refuse a request that has a field which the server would not apply.",
)
@click.option(
    "--parse-special",
    is_flag=True,
    help="Read special tokens in the prompts of /v1/completions as tokens. Code editors need"
    " this for fill-in-the-middle prompts.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[NAME.]KEY=VALUE",
    help="Set an option for the model NAME, or for all models, as in chat.n_ctx=4096, "
    "chat.aliases=gpt-4o, embed.truncate=true or defaults.temperature=0.2. VALUE is "
    "read as JSON if it is valid JSON, and otherwise as text. Repeatable.",
)
@engine_options
def command(
    models: tuple[str, ...],
    host: str,
    port: int,
    api_key: tuple[str, ...],
    no_auth: bool,
    allow_origin: tuple[str, ...],
    allow_host: tuple[str, ...],
    preload: tuple[str, ...],
    sha256: tuple[str, ...],
    projector: tuple[str, ...],
    memory_budget: int | None,
    idle_timeout: float | None,
    max_requests: int,
    strict: bool,
    parse_special: bool,
    settings: tuple[str, ...],
    **options: Any,
) -> None:
    """Serve models with the OpenAI, Anthropic and Ollama APIs.

    NAME is the name by which clients ask for a model. Without it, the name is MODEL itself, or for
    a file, its name without the folder and ".gguf".
    """
    if not (is_loopback(host) or api_key or no_auth):
        raise click.UsageError(
            f"{host} is open to other machines. Give --api-key, or --no-auth to let anyone call it."
        )
    try:
        import uvicorn

        from llamabind.server import create_app
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"{error}. In llamabind's source folder, run: pip install '.[server]'"
        ) from None

    specs = {
        name: {"source": source, **given(options)} for name, source in map(_name_and_source, models)
    }
    if len(specs) < len(models):
        raise click.UsageError("Two models have the same name. Write NAME=MODEL.")
    first = next(iter(specs))
    for name in preload or [first]:
        _spec(specs, name)["preload"] = True
    for entry in sha256:
        name, _, digest = entry.rpartition("=")
        _spec(specs, name or first).setdefault("sha256", []).append(digest)
    for entry in projector:
        name, source = (
            (first, entry) if os.path.exists(entry) or "=" not in entry else _name_and_source(entry)
        )
        _spec(specs, name)["projector"] = source
    for setting in settings:
        _apply_setting(specs, setting)
    logging.getLogger("llamabind.server").setLevel(logging.INFO)  # to log each model as it loads
    budget = memory_budget and memory_budget << 20
    app = create_app(
        specs,
        api_keys=api_key or None,
        allow_origins=allow_origin,
        # A server that is open to other machines is reached by names that we cannot know.
        allow_hosts=allow_host or (() if is_loopback(host) else "*"),
        memory_budget=budget,
        idle_timeout=idle_timeout,
        max_requests=max_requests,
        strict=strict,
        parse_special=parse_special,
    )
    uvicorn.run(app, host=host, port=port, timeout_graceful_shutdown=300)


def _apply_setting(specs: dict[str, dict[str, Any]], setting: str) -> None:
    key, equals, value = setting.partition("=")
    if not equals:
        raise click.UsageError(f"--set {setting} has no value. Write KEY=VALUE.")
    with contextlib.suppress(ValueError):
        value = json.loads(value)
    # A model's name may contain dots, so take the longest name that matches.
    named = max((name for name in specs if key.startswith(f"{name}.")), key=len, default=None)
    outer, *inner = key.removeprefix(f"{named}.").split(".", 1)
    path = [outer.replace("-", "_"), *inner]  # an adapter's name keeps its dashes and dots
    if path[0] == "defaults" and inner:
        keyword, *variable = inner[0].split(".", 1)
        path[1:] = [keyword.replace("-", "_"), *variable]
    for spec in [specs[named]] if named else specs.values():
        _set(spec, path, value, key)


def _set(settings: dict[Any, Any], path: list[str], value: Any, key: str) -> None:
    name, *rest = path
    if rest:
        if not isinstance(inner := settings.get(name, {}), dict):
            raise click.UsageError(
                f"--set {key}: {name} is a single value, so it has no key {rest[0]}."
            )
        _set(inner := inner.copy(), rest, value, key)  # a copy, since models may share it
        value = inner
    if name == "aliases":
        value = [*settings.get(name, ()), *(value if isinstance(value, list) else [value])]
    elif (
        name == "defaults" and isinstance(value, dict) and isinstance(value.get("logit_bias"), dict)
    ):
        biases = value["logit_bias"].items()  # JSON keys are strings
        value = value | {"logit_bias": {int(t) if str(t).isdecimal() else t: b for t, b in biases}}
    settings[name] = value


def _name_and_source(argument: str) -> tuple[str, str]:
    """Split NAME=MODEL. A file's default name omits its folder, which clients should not see."""
    if os.path.exists(argument):
        return os.path.basename(os.path.abspath(argument)).removesuffix(".gguf"), argument
    match = re.fullmatch(r"([^=]+)=(.+)", argument)
    return (match[1], match[2]) if match else (argument.removeprefix("ollama://"), argument)


def _spec(specs: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    if name not in specs:
        raise click.UsageError(f"{name} is not one of the models: {', '.join(specs)}.")
    return specs[name]
