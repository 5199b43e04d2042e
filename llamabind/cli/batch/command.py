"""`llamabind batch`."""

import dataclasses
import functools
import hashlib
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import click

import llamabind as lb
from llamabind.cli.batch.reader import PROMPTS, Line, read_lines
from llamabind.cli.batch.writer import Output, Record
from llamabind.cli.shared import engine_options, given, projector_option, sampling_options
from llamabind.files.progress import bar_class

_SHAPING = (
    "chat_template",
    "kv_type",
    "max_image_tokens",
)  # the engine's flags that change an answer
# A column of one of these names is carried as "input_NAME".
_OURS = {"line", "input", "run", "error", "text", "reasoning", "tool_calls", "logprobs", "usage"}
_OURS |= {"finish_reason", "seed", "stop", "parsed", "choice_probs", "timings", "not_applied"}


class _Job(NamedTuple):
    """What the flags ask of every line."""

    template: str | None
    system: str | None
    defaults: dict[str, Any]


def _schema(context: click.Context, option: click.Parameter, value: str | None) -> Any:
    if value is None:
        return None
    try:
        return json.loads(value if value.lstrip()[:1] == "{" else Path(value).read_bytes())
    except (OSError, ValueError) as error:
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
@click.option("--encoding", help="A table's encoding, where the guess is wrong.")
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
    job = _Job(template, system, defaults)
    _check_flags(job, encoding)
    from llamabind.cli.batch.requests import columns_of

    with ExitStack() as stack:
        if str(source) == "-" or not source.is_file():  # it is read more than once
            source = _spooled(source, stack)
        elif output.exists() and output.samefile(source):
            raise click.UsageError("INPUT must not be the output.")
        reading = source, encoding, columns_of(template or "") or PROMPTS
        total = _count(read_lines(*reading, functools.partial(click.echo, err=True)), job)
        lines = read_lines(*reading)
        out = stack.enter_context(Output(output, lines, _run_of(model, job, flags), overwrite))
        _check_resumed(out, keep)
        earlier = list(out.failures.values()) if retry_failed else []
        bar = stack.enter_context(bar_class(progress)(total=total, initial=out.done, unit="line"))
        if out.done < total or earlier:
            answers = _answerer(model, next(read_lines(*reading)), job, given(flags), stack)
            for line, record in answers(lines):
                out.write(line, record)
                bar.update()
            if earlier:
                out.mend(answers(list(out.failures.values())))
    failed = len(out.failures)
    counted = "1 line" if total == 1 else f"{total} lines"
    click.echo(f"{counted}, {failed} with an error: {click.format_filename(output)}", err=True)
    if failed and failed == total:
        raise click.ClickException("Every line failed. Once that is mended, give --retry-failed.")


def _answerer(
    model: str, first: Line, job: _Job, flags: dict[str, Any], stack: ExitStack
) -> Callable[[Iterable[Line]], Iterator[tuple[Line, Record]]]:
    """Load the model, as the kind that the first line needs."""
    from llamabind.cli.batch import embeddings

    if embeddings.is_for_embeddings(first):
        placing = {
            name: flags[name] for name in ("threads", "device", "gpu_layers") if name in flags
        }
        embedder = stack.enter_context(lb.Embedder(model, **placing))
        return functools.partial(embeddings.answers, embedder)
    llm = stack.enter_context(lb.Engine(model, **flags))
    if (schema := job.defaults["schema"]) is not None:  # compiled now, or every line would fail
        llm.generate([0], schema=schema, max_tokens=0).result()
    return lambda lines: _answers(llm, lines, job)


def _check_flags(job: _Job, encoding: str | None) -> None:
    from llamabind.engine import options

    options.check(job.defaults, 1)
    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise click.UsageError(f"--encoding {encoding} is not a text encoding.") from None


def _spooled(source: Path, stack: ExitStack) -> Path:
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "input")
    stream = sys.stdin.buffer if str(source) == "-" else stack.enter_context(source.open("rb"))
    with copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return copy


def _count(lines: Iterator[Line], job: _Job) -> int:
    """A table's columns are known at once, so a wrong one fails before any work."""
    from llamabind.cli.batch.requests import missing_columns

    first = next(lines, None)
    if first and first.is_row and first.text.startswith("{"):
        names = list(first.parse())
        known, listed = set(map(str.lower, names)), ", ".join(names)
        if job.template is None and known.isdisjoint({"prompt", "text", "messages"}):
            raise click.UsageError(f"No column is named prompt. Give a --template over: {listed}.")
        if missing := missing_columns(job.template or "", known):
            raise click.UsageError(f"--template names {{{missing[0]}}}. The columns are: {listed}.")
    return 0 if first is None else 1 + sum(1 for _ in lines)


def _run_of(model: str, job: _Job, flags: dict[str, Any]) -> str:
    from llamabind.files.header import fingerprint, read_model
    from llamabind.files.source import locate

    weights = fingerprint(read_model(locate(model).path(None)))
    shaping = {name: flags[name] for name in _SHAPING if flags[name] not in (None, "f16")}
    return hashlib.sha256(json.dumps([weights, job, shaping]).encode()).hexdigest()[:12]


def _check_resumed(out: Output, keep: bool) -> None:
    if out.foreign and not keep:
        raise click.ClickException(
            f"The output has {out.foreign} answers from another model or other options. "
            "Give --overwrite to start again, --keep to go on, or name another output."
        )
    if out.unmarked:
        note = f"Keeping {out.unmarked} answers of an earlier release, whose model is not recorded."
        click.echo(note, err=True)


def _answers(llm: "lb.Engine", lines: Iterable[Line], job: _Job) -> Iterator[tuple[Line, Record]]:
    """In the order of the input."""
    from llamabind.engine.frontend import dispatcher_of
    from llamabind.engine.mapping import Window

    def start(item: tuple[Line, Record]) -> "lb.Generation | None":
        record, generation = _start(llm, item[0], job)
        item[1].update(record)
        return generation

    # Twice as many as can run, so that the next are already prepared.
    window: Window[tuple[Line, Record]] = Window(
        ((line, {}) for line in lines), start, 2 * dispatcher_of(llm).facts.parallel
    )
    for (line, record), outcome in window:
        yield line, record | _fields_of(outcome)


def _start(llm: "lb.Engine", line: Line, job: _Job) -> tuple[Record, "lb.Generation | None"]:
    from llamabind.cli.batch import requests

    carried: Record = {}
    generation = None
    remarks: Record
    try:
        asked = requests.read(line, job.template, job.system, carried)
        generation = requests.start(llm, asked, job.defaults)
        remarks = {"not_applied": asked.not_applied} if asked.not_applied else {}
    except (lb.InvalidInputError, TypeError, ValueError, RecursionError) as error:
        remarks = {"error": str(error)}
    record = {f"input_{name}" if name in _OURS else name: value for name, value in carried.items()}
    return record | remarks, generation


def _fields_of(outcome: "lb.Result | lb.Error | None") -> Record:
    if not isinstance(outcome, lb.Result):
        return {"error": str(outcome)} if outcome else {}
    fields = dataclasses.asdict(outcome)
    del fields["tokens"]
    return {
        key: value for key, value in fields.items() if key == "text" or value not in (None, "", ())
    }
