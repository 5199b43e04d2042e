"""`llamabind serve`."""

import contextlib
import json
import logging
import os
import re
from typing import Any

import click

from llamabind.cli.shared import engine_options, given, is_loopback


@click.command("serve")
@click.argument("models", nargs=-1, required=True, metavar="[NAME=]MODEL...")
@click.option("--host", default="127.0.0.1", help="The address to listen on.")
@click.option("--port", default=8000, type=click.IntRange(0, 65535), help="The port to listen on.")
@click.option(
    "--api-key",
    multiple=True,
    envvar="LLAMABIND_API_KEY",
    help="A key that clients must send. Repeatable; also read from LLAMABIND_API_KEY.",
)
@click.option("--no-auth", is_flag=True, help="Allow an address other than loopback with no key.")
@click.option(
    "--allow-origin",
    multiple=True,
    metavar="URL",
    help="Let a web page call the server, such as https://app.example.com. Repeatable.",
)
@click.option(
    "--allow-host",
    multiple=True,
    metavar="NAME",
    help="Answer to this host name as well as to the local ones. Repeatable.",
)
@click.option("--isolated", is_flag=True, help="Run each generating model in a child process.")
@click.option(
    "--preload",
    multiple=True,
    metavar="NAME",
    help="Load before reporting ready. The default is the first model.",
)
@click.option(
    "--sha256",
    multiple=True,
    metavar="[NAME=]DIGEST",
    help="Check a model's weights before reporting ready.",
)
@click.option(
    "--projector",
    multiple=True,
    metavar="[NAME=]SOURCE",
    help="A model's encoder for images and audio. With no name, the first model's.",
)
@click.option(
    "--memory-budget",
    type=click.IntRange(1),
    metavar="MIB",
    help="Unload models to stay under this.",
)
@click.option(
    "--idle-timeout",
    type=float,
    metavar="SECONDS",
    help="Unload a model that is unused for this long.",
)
@click.option("--max-requests", default=256, help="Requests at once for each model, before a 429.")
@click.option("--strict", is_flag=True, help="Refuse a field that would not be applied.")
@click.option(
    "--parse-special",
    is_flag=True,
    help="Read control tokens in /v1/completions, as editors that fill in the middle need.",
)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="[NAME.]KEY=VALUE",
    help="An option for one model or for all, such as chat.n_ctx=4096, chat.aliases=gpt-4o, "
    "embed.truncate=true or defaults.temperature=0.2. A value is JSON, or else text.",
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
    """Serve models over OpenAI's, Anthropic's and Ollama's HTTP APIs."""
    if not (is_loopback(host) or api_key or no_auth):
        raise click.UsageError(f"{host} is open to other machines. Give --api-key, or --no-auth.")
    try:
        import uvicorn

        from llamabind.server import create_app
    except ModuleNotFoundError as error:
        raise click.ClickException(
            f"{error}. In llamabind's source folder, run: pip install '.[server]'"
        ) from None

    specs = {name: {"source": source, **given(options)} for name, source in map(_named, models)}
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
            (first, entry) if os.path.exists(entry) or "=" not in entry else _named(entry)
        )
        _spec(specs, name)["projector"] = source
    for setting in settings:
        _apply(specs, setting)
    logging.getLogger("llamabind.server").setLevel(logging.INFO)  # it says what it loads, and how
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


def _apply(specs: dict[str, dict[str, Any]], setting: str) -> None:
    key, equals, value = setting.partition("=")
    if not equals:
        raise click.UsageError(f"--set {setting} has no value. Write KEY=VALUE.")
    with contextlib.suppress(ValueError):
        value = json.loads(value)
    # A name may itself hold dots.
    named = max((name for name in specs if key.startswith(f"{name}.")), key=len, default=None)
    outer, _, inner = key.removeprefix(f"{named}.").partition(".")
    outer = outer.replace("-", "_")
    if outer == "defaults":  # these are keywords too, whereas an adapter's name is the user's own
        inner = inner.replace("-", "_")
    for spec in [specs[named]] if named else specs.values():
        if inner and not isinstance(spec.setdefault(outer, {}), dict):
            raise click.UsageError(f"--set {key}: {outer} has no parts.")
        spec[outer] = spec[outer] | {inner: value} if inner else value


def _named(argument: str) -> tuple[str, str]:
    """A file's default name leaves out its folder, which is not for clients to see."""
    if os.path.exists(argument):
        return os.path.basename(os.path.abspath(argument)).removesuffix(".gguf"), argument
    match = re.fullmatch(r"([^=]+)=(.+)", argument)
    return (match[1], match[2]) if match else (argument.removeprefix("ollama://"), argument)


def _spec(specs: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    if name not in specs:
        raise click.UsageError(f"{name} is not one of the models: {', '.join(specs)}.")
    return specs[name]
