"""`llamabind batch`."""

import dataclasses
import functools
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import click

import llamabind as lb
from llamabind.cli import text_files
from llamabind.cli.batch.reader import Line, read_lines
from llamabind.cli.batch.template import columns_of
from llamabind.cli.batch.writer import BatchOutput, Record, is_output
from llamabind.cli.shared import (
    MODEL_HELP,
    engine_options,
    given,
    projector_option,
    sampling_options,
    shown,
)
from llamabind.files.progress import bar_class

_FLAGS_THAT_CHANGE_ANSWERS = ("chat_template", "kv_type", "max_image_tokens")
_DESCRIPTIVE = re.compile(r"general\.(?!sampling\.)|split\.|quantize\.")
# An input column with one of these names is copied to the output as "input_NAME".
_OUTPUT_FIELDS = {
    "line",
    "input",
    "run",
    "error",
    "text",
    "reasoning",
    "tool_calls",
    "logprobs",
    "usage",
}
_OUTPUT_FIELDS |= {
    "finish_reason",
    "seed",
    "stop",
    "parsed",
    "choice_probs",
    "timings",
    "not_applied",
}


class _BatchJob(NamedTuple):
    """The settings from the command line that apply to every line."""

    template: str | None
    system: str | None
    defaults: dict[str, Any]


def _schema(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    text = value if value.lstrip()[:1] == "{" else text_files.read_option(value)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"It must be JSON, or a file of JSON: {error}.") from None


@click.command("batch", epilog=MODEL_HELP)
@click.argument("model")
@click.argument(
    "source",
    metavar="INPUT",
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="The file to write the results to, as JSON lines. Required.",
)
@click.option("-s", "--system", metavar="TEXT", help="A system message for every line.")
@click.option(
    "--schema",
    callback=_schema,
    metavar="SCHEMA",
    help="A JSON Schema that every answer must match, or a file that contains one.",
)
@click.option(
    "--template",
    metavar="TEXT",
    help="Build each prompt from the line's columns, as in 'Summarise: {body}'.",
)
@text_files.encoding_option
@click.option(
    "--retry-failed", is_flag=True, help="Rerun the lines that have an error in the output."
)
@click.option(
    "--keep",
    is_flag=True,
    help="Resume even if the existing answers came from another model or other options.",
)
@click.option("--overwrite", is_flag=True, help="Discard the existing output and start again.")
@click.option(
    "--progress/--no-progress",
    default=None,
    help="Show or hide the progress bar. By default it is shown on a terminal.",
)
@sampling_options
@engine_options
@projector_option
def command(
    model: str,
    source: Path,
    output: Path,
    system: str | None,
    template: str | None,
    encoding: str | None,
    retry_failed: bool,
    keep: bool,
    overwrite: bool,
    progress: bool | None,
    **flags: Any,
) -> None:
    """Answer a file of prompts, and resume if interrupted.

    INPUT is JSON lines, a JSON array, an OpenAI batch file, CSV or TSV. Use "-" for standard input.

    Each line has "messages" or "prompt" (one user message) to chat, or "text" to continue. It may
    also have an "id" and any option of Engine.chat. Other columns are copied to the output, and a
    line that fails gets an "error" there. Run the same command again to resume.
    """
    defaults = {name: flags.pop(name) for name in ("max_tokens", "temperature", "seed", "schema")}
    job = _BatchJob(template, system, defaults)
    _check_flags(job)
    with ExitStack() as stack:
        _refuse_to_overwrite(output, source, model, flags)
        if str(source) == "-" or not source.is_file():  # it is read more than once
            source = _spooled(source, stack)
        reading = source, encoding, columns_of(template or "")
        # This first pass finds every row that cannot be read, before any work.
        total = sum(1 for _ in read_lines(*reading, functools.partial(click.echo, err=True)))
        run = _run_id(model, job, flags)
        out = stack.enter_context(BatchOutput(output, read_lines(*reading), run, overwrite))
        _check_resumed(out, keep)
        again = list(out.failures) if retry_failed else out.edited
        bar = stack.enter_context(bar_class(progress)(total=total, initial=out.done, unit="line"))
        if out.done < total or again:
            answers = _answerer(model, next(read_lines(*reading)), job, given(flags), stack)
            for line, record in answers(out.unanswered):
                out.write(line, record)
                bar.update()
            out.retry(again, answers([out.failures[index].line for index in again]))
    failed = len(out.failures)
    counted = "1 line" if total == 1 else f"{total} lines"
    click.echo(f"{counted}, {failed} with an error: {click.format_filename(output)}", err=True)
    if failed:
        line, error = out.failures[min(out.failures)]
        first = f"The first error, at line {line.number}: {shown(error, sys.stderr)}"
        if failed == total:
            raise click.ClickException(
                f"All lines failed. {first}\nFix it, then rerun with --retry-failed."
            )
        click.echo(first, err=True)


def _refuse_to_overwrite(output: Path, source: Path, model: str, flags: dict[str, Any]) -> None:
    from llamabind.files.export import files_of
    from llamabind.files.source import locate

    output = Path(os.path.realpath(output))  # the file that is written, even for "missing/../in"
    if not output.exists():
        return
    with suppress(OSError):  # standard input may have no descriptor
        facts = os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat()
        if os.path.samestat(facts, output.stat()):
            raise click.UsageError("INPUT must not be the output.")
    if not output.is_file():
        raise click.UsageError("The output must be a regular file, so that a run can resume.")
    if is_output(output):  # an earlier output is safe to write, even in the model's folder
        return
    read = text_files.files_of_options()
    for name in (model, flags["projector"], flags["speculate"]):
        if name == model or (name and os.path.exists(name)):
            read += files_of(locate(name))
    with output.open("rb") as file:
        is_model = file.read(4) == b"GGUF"
    if is_model or any(path.exists() and path.samefile(output) for path in read):
        raise click.UsageError(
            f"The output, {output}, is a model's file or one that this run reads. Name another."
        )


def _answerer(
    model: str, first: Line, job: _BatchJob, flags: dict[str, Any], stack: ExitStack
) -> Callable[[Iterable[Line]], Iterator[tuple[Line, Record]]]:
    """Load the model as an `Embedder` or an `Engine`, depending on the first line."""
    from llamabind.cli.batch import embeddings

    if embeddings.is_for_embeddings(first):
        placement = {
            name: flags[name] for name in ("threads", "device", "gpu_layers") if name in flags
        }
        embedder = stack.enter_context(lb.Embedder(model, **placement))
        return functools.partial(embeddings.answers, embedder)
    llm = stack.enter_context(lb.Engine(model, defaults=job.defaults | {"priority": 1}, **flags))
    if (schema := job.defaults["schema"]) is not None:  # report a bad schema once, not on each line
        llm.generate([0], schema=schema, max_tokens=0).result()
    return lambda lines: _answers(llm, lines, job)


def _check_flags(job: _BatchJob) -> None:
    from llamabind.engine.requests import options

    options.check(given(job.defaults), 1)
    if job.template is not None and not columns_of(job.template):
        raise click.UsageError(
            "--template names no column, so no line would reach the model. Write one as {body}."
        )


def _spooled(source: Path, stack: ExitStack) -> Path:
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "input")
    stream = sys.stdin.buffer if str(source) == "-" else stack.enter_context(source.open("rb"))
    with copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return copy


def _run_id(model: str, job: _BatchJob, flags: dict[str, Any]) -> str:
    """A hash of the model and the options. Version 2 of the output stores only its first half."""
    from llamabind.files.header import fingerprint
    from llamabind.files.identity import Identity
    from llamabind.files.source import locate

    headers = locate(model).headers(None)
    changing = {
        name: flags[name] for name in _FLAGS_THAT_CHANGE_ANSWERS if flags[name] not in (None, "f16")
    }
    # The chat template and the sampling settings change answers, but descriptive metadata does not.
    metadata = {k: v for k, v in headers[0].metadata.items() if not _DESCRIPTIVE.match(k)}
    exact = [Identity(headers).digest, metadata, flags["projector"]]
    halves = (json.dumps(half).encode() for half in ([fingerprint(headers), job, changing], exact))
    return "".join(hashlib.sha256(half).hexdigest()[:12] for half in halves)


def _check_resumed(out: BatchOutput, keep: bool) -> None:
    if out.foreign and not keep:
        raise click.ClickException(
            f"The output has {out.foreign} answers from another model or other options. "
            "Give --overwrite to start again, --keep to keep them and continue, or name another output."
        )
    if out.unmarked:
        note = f"Keeping {out.unmarked} answers from a release that did not record the model."
        click.echo(note, err=True)


def _answers(
    llm: "lb.Engine", lines: Iterable[Line], job: _BatchJob
) -> Iterator[tuple[Line, Record]]:
    """Yield each line with its output record, in the order of the input."""
    from llamabind.engine.mapping import Window

    def start(item: tuple[Line, Record]) -> "lb.Generation | None":
        record, generation = _start(llm, item[0], job)
        item[1].update(record)
        return generation

    # Submit twice as many lines as can run, so that the next ones are ready when a slot frees up.
    window: Window[tuple[Line, Record]] = Window(
        ((line, {}) for line in lines), start, 2 * llm.max_parallel
    )
    for (line, record), outcome in window:
        yield line, record | _fields_of(outcome)


def _start(llm: "lb.Engine", line: Line, job: _BatchJob) -> tuple[Record, "lb.Generation | None"]:
    from llamabind.cli.batch import requests
    from llamabind.protocols.problems import Problem

    carried: Record = {}
    generation = None
    remarks: Record
    try:
        generation, not_applied = requests.start(llm, line, job.template, job.system, carried)
        remarks = {"not_applied": not_applied} if not_applied else {}
    except (Problem, TypeError, ValueError, RecursionError) as error:
        remarks = {"error": str(error)}
    record: Record = {}
    for name, value in carried.items():
        key = name
        while key in _OUTPUT_FIELDS or key in record or (key != name and key in carried):
            key = f"input_{key}"
        record[key] = value
    return record | remarks, generation


def _fields_of(outcome: "lb.Result | lb.Error | None") -> Record:
    if not isinstance(outcome, lb.Result):
        return {"error": str(outcome)} if outcome else {}
    fields = dataclasses.asdict(outcome)
    del fields["tokens"]
    return {
        key: value for key, value in fields.items() if key == "text" or value not in (None, "", ())
    }
