"""`llamabind batch`."""

import dataclasses
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import llamabind as lb
from llamabind.cli.batch_files import Line, Output, read_lines
from llamabind.cli.shared import engine_options, given, projector_option, sampling_options
from llamabind.files.progress import bar_class

_AHEAD = 256  # lines in the engine, or waiting for an earlier one, at a time


@click.command("batch")
@click.argument("model")
@click.argument(
    "source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The results, as JSON lines.",
)
@click.option("--progress/--no-progress", default=None, help="The default is a bar on a terminal.")
@sampling_options
@engine_options
@projector_option
def command(
    model: str,
    source: Path,
    output: Path,
    progress: bool | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **engine: Any,
) -> None:
    """Answer each line of INPUT, a file of JSON lines.

    A line has "messages" or "prompt" (one user message) to chat, or "text" to continue; an optional
    "id"; and any of chat()'s options. Run it again to resume. A line that fails gets an "error".
    """
    defaults = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    try:
        if not source.is_file() or (output.exists() and output.samefile(source)):
            raise click.UsageError("INPUT must be a regular file, and not the output.")
        total, lines = sum(1 for _ in read_lines(source)), read_lines(source)
        with (
            Output(output, lines) as out,
            bar_class(progress)(total=total, initial=out.done, unit="line") as bar,
        ):
            if out.done < total:
                with lb.Engine(model, **given(engine)) as llm:
                    for line, record in _answers(llm, lines, defaults):
                        out.write(line, record)
                        bar.update()
    except OSError as error:
        raise click.ClickException(str(error)) from None
    click.echo(
        f"{total} lines, {out.failed} with an error: {click.format_filename(output)}", err=True
    )


def _answers(
    llm: "lb.Engine", lines: Iterator[Line], defaults: dict[str, Any]
) -> Iterator[tuple[Line, dict[str, Any]]]:
    """In the order of the input."""
    started: deque[tuple[Line, dict[str, Any], lb.Generation | None]] = deque()
    for line in lines:
        record: dict[str, Any] = {}
        started.append((line, record, _start(llm, line, defaults, record)))
        while started and (len(started) >= _AHEAD or not started[0][2] or started[0][2].done):
            yield _finish(*started.popleft())
    while started:
        yield _finish(*started.popleft())


def _start(
    llm: "lb.Engine", line: Line, defaults: dict[str, Any], record: dict[str, Any]
) -> "lb.Generation | None":
    try:
        request = line.parse()
        if "id" in request:
            record["id"] = request.pop("id")
        keys = [key for key in ("messages", "prompt", "text") if key in request]
        if len(keys) != 1:
            raise lb.InvalidInputError("A line needs one of 'messages', 'prompt' and 'text'.")
        given = request.pop(keys[0])
        if isinstance(biases := request.get("logit_bias"), dict):  # JSON keys are strings
            request["logit_bias"] = {int(token): bias for token, bias in biases.items()}
        start: Any = llm.generate if keys == ["text"] else llm.chat
        generation: lb.Generation = start(given, **defaults | request)
        return generation
    except (lb.InvalidInputError, TypeError, ValueError, RecursionError) as error:
        record["error"] = str(error)
        return None


def _finish(
    line: Line, record: dict[str, Any], generation: "lb.Generation | None"
) -> tuple[Line, dict[str, Any]]:
    try:
        if generation:
            fields = dataclasses.asdict(generation.result())
            del fields["tokens"]
            record |= {
                key: value
                for key, value in fields.items()
                if key == "text" or value not in (None, "", ())
            }
    except lb.ClosedError:
        raise  # no fault of this line
    except lb.Error as error:
        record["error"] = str(error)
    return line, record
