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
from llamabind.cli.shared import engine_options, given, projector_option, sampling_options, shown
from llamabind.files.progress import bar_class

_SHAPING = (
    "chat_template",
    "kv_type",
    "max_image_tokens",
)  # the engine's flags that change an answer
_DESCRIPTIVE = re.compile(r"general\.(?!sampling\.)|split\.|quantize\.")
# A column of one of these names is carried as "input_NAME".
_OURS = {"line", "input", "run", "error", "text", "reasoning", "tool_calls", "logprobs", "usage"}
_OURS |= {"finish_reason", "seed", "stop", "parsed", "choice_probs", "timings", "not_applied"}


class _BatchJob(NamedTuple):
    """What the flags ask of every line."""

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


@click.command("batch")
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
    help="The results, as JSON lines.",
)
@click.option("-s", "--system", help="A system message for every line.")
@click.option("--schema", callback=_schema, help="A JSON Schema for the answers, or its file.")
@click.option("--template", help="A prompt that names columns, such as 'Summarise: {body}'.")
@text_files.encoding_option
@click.option("--retry-failed", is_flag=True, help="Answer again the lines that have an error.")
@click.option(
    "--keep", is_flag=True, help="Resume over answers from another model or other options."
)
@click.option("--overwrite", is_flag=True, help="Start again, whatever the output holds.")
@click.option("--progress/--no-progress", default=None, help="The default is a bar on a terminal.")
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
    """Answer each line of INPUT: JSON lines, OpenAI's batch lines or CSV. "-" is standard input.

    A line has "messages" or "prompt" (one user message) to chat, or "text" to continue; an optional
    "id"; and any of chat()'s options. Other columns are carried to the output. Run it again to
    resume. A line that fails gets an "error".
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
        run = _run_of(model, job, flags)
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

    if not output.exists():
        return
    with suppress(OSError):  # standard input may have no descriptor
        facts = os.fstat(sys.stdin.fileno()) if str(source) == "-" else source.stat()
        if os.path.samestat(facts, output.stat()):
            raise click.UsageError("INPUT must not be the output.")
    if not output.is_file():
        raise click.UsageError("The output must be a regular file, so that a run can resume.")
    if is_output(output):  # which may well lie in the model's folder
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
    """Load the model, as the kind that the first line needs."""
    from llamabind.cli.batch import embeddings

    if embeddings.is_for_embeddings(first):
        placing = {
            name: flags[name] for name in ("threads", "device", "gpu_layers") if name in flags
        }
        embedder = stack.enter_context(lb.Embedder(model, **placing))
        return functools.partial(embeddings.answers, embedder)
    llm = stack.enter_context(lb.Engine(model, defaults=job.defaults | {"priority": 1}, **flags))
    if (schema := job.defaults["schema"]) is not None:  # compiled now, or every line would fail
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


def _run_of(model: str, job: _BatchJob, flags: dict[str, Any]) -> str:
    """A name for all that shapes the answers. Version 2 of the output has only its first half."""
    from llamabind.files.header import fingerprint
    from llamabind.files.identity import Identity
    from llamabind.files.source import locate

    headers = locate(model).headers(None)
    shaping = {name: flags[name] for name in _SHAPING if flags[name] not in (None, "f16")}
    # The chat template and the sampling settings count too, but not the names.
    metadata = {k: v for k, v in headers[0].metadata.items() if not _DESCRIPTIVE.match(k)}
    exact = [Identity(headers).digest, metadata, flags["projector"]]
    halves = (json.dumps(half).encode() for half in ([fingerprint(headers), job, shaping], exact))
    return "".join(hashlib.sha256(half).hexdigest()[:12] for half in halves)


def _check_resumed(out: BatchOutput, keep: bool) -> None:
    if out.foreign and not keep:
        raise click.ClickException(
            f"The output has {out.foreign} answers from another model or other options. "
            "Give --overwrite to start again, --keep to go on, or name another output."
        )
    if out.unmarked:
        note = f"Keeping {out.unmarked} answers of an earlier release, whose model is not recorded."
        click.echo(note, err=True)


def _answers(
    llm: "lb.Engine", lines: Iterable[Line], job: _BatchJob
) -> Iterator[tuple[Line, Record]]:
    """In the order of the input."""
    from llamabind.engine.mapping import Window

    def start(item: tuple[Line, Record]) -> "lb.Generation | None":
        record, generation = _start(llm, item[0], job)
        item[1].update(record)
        return generation

    # Twice as many as can run, so that the next are already prepared.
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
        while key in _OURS or key in record or (key != name and key in carried):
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
