"""Converting with llama.cpp's own scripts, which need the extra `convert`.

They run in a subprocess, on a folder that holds only a repository's data: no Python and no pickles.
"""

import contextlib
import importlib.util
import json
import logging
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import gguf

from llamabind.capi import _loader
from llamabind.errors import ModelLoadError
from llamabind.files.converter import generation_config, sentence_config
from llamabind.files.converter.checkpoint import Checkpoint
from llamabind.files.names import parse
from llamabind.files.progress import watch
from llamabind.files.repository import HubRepository, ModelFolder
from llamabind.files.storage import if_abandoned, scratch_beside

_DATA = (".json", ".txt", ".model", ".tiktoken", ".jinja")
_OTHER_FORMATS = ("onnx/", "openvino/", "original/", "coreml/")
_ADVICE = "llama.cpp's own scripts, which need the extra 'convert': pip install '.[convert]'"


def _scripts() -> Path:
    return _loader.folder() / "scripts"


def _is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers")))


def convert_model(
    repository: ModelFolder,
    weights: list[str],
    path: Path,
    kind: str | None,
    projector: bool,
    refusal: ModelLoadError,
    tick: Callable[[], None],
) -> None:
    """`refusal` is our converter's error. If the scripts would fail too, it is raised before any download."""
    checkpoint = Checkpoint(repository, weights)
    quoted = json.dumps(checkpoint.architecture)
    if not any(quoted in file.read_text("utf-8") for file in _scripts().glob("conversion/*.py")):
        raise refusal
    if not _is_installed():
        raise ModelLoadError(f"{refusal} Or convert it with {_ADVICE}") from None
    options = ["--mmproj"] if projector else []
    settings = sentence_config.settings(checkpoint)
    if not projector:
        settings |= generation_config.settings(checkpoint)
    if "Dense" in (checkpoint.text("modules.json") or ""):
        options.append("--sentence-transformers-dense-modules")
        weights = weights + [f for f in repository.files if f.endswith("Dense/model.safetensors")]
    with scratch_beside(path) as staged:
        data = [
            f for f in repository.files if f.endswith(_DATA) and not f.startswith(_OTHER_FORMATS)
        ]
        _stage(repository, [*data, *weights], staged)
        options += ["--model-name", Path(repository.name).name]
        theirs = staged / "converted.gguf" if settings else path
        _run("convert_hf_to_gguf.py", repository.name, staged, theirs, kind, options, tick)
        if settings:
            _copy_with(settings, theirs, path)


def _copy_with(settings: dict[str, object], source: Path, path: Path) -> None:
    """The scripts ignore many of a checkpoint's settings, so copy their output and add the settings."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    sentence_config.add_settings(writer, settings)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def convert_adapter(
    repository: ModelFolder, path: Path, kind: str | None, tick: Callable[[], None]
) -> None:
    if not _is_installed():
        raise ModelLoadError(f"{repository.name} is a PEFT adapter. Convert it with {_ADVICE}")
    checkpoint = Checkpoint(repository, [])
    config = checkpoint.json("adapter_config.json")
    if not isinstance(config, dict) or config.get("peft_type") != "LORA":
        raise checkpoint.unsupported("it is not a LoRA adapter")
    for key in ("use_dora", "alpha_pattern", "modules_to_save"):  # the scripts would ignore these
        if config.get(key):
            raise checkpoint.unsupported(f"it sets {key}")
    if config.get("use_rslora"):
        if config.get("rank_pattern"):
            raise checkpoint.unsupported("it sets use_rslora with rank_pattern")
        # llama.cpp divides by the rank, and rsLoRA by its square root.
        config["lora_alpha"] *= math.sqrt(config["r"])
    with scratch_beside(path) as staged:
        _stage(_base_of(repository, config), ["config.json"], staged / "base")
        _stage(repository, ["adapter_model.safetensors"], staged)
        (staged / "adapter_config.json").write_text(json.dumps(config))
        options = ["--base", str(staged / "base")]
        _run("convert_lora_to_gguf.py", repository.name, staged, path, kind, options, tick)


def _base_of(adapter: ModelFolder, config: dict[str, object]) -> ModelFolder:
    base = str(config.get("base_model_name_or_path") or "")
    if base and os.path.isfile(os.path.join(base, "config.json")):
        return ModelFolder(Path(base).absolute())
    if name := parse(base):
        return HubRepository(name.repository, None, False)
    raise ModelLoadError(
        f"{adapter.name} was trained on {base!r}, which was not found. In its adapter_config.json, "
        "set base_model_name_or_path to that model's folder or hub name."
    )


def _stage(repository: ModelFolder, files: Iterable[str], folder: Path) -> None:
    for file in files:
        source, link = repository.fetch(file).resolve(), folder / file
        link.parent.mkdir(parents=True, exist_ok=True)
        try:
            link.symlink_to(source)
        except OSError:  # on Windows, most users may not create symlinks
            shutil.copyfile(source, link)


def _run(
    script: str,
    name: str,
    folder: Path,
    path: Path,
    kind: str | None,
    options: list[str],
    tick: Callable[[], None],
) -> None:
    command = [sys.executable, Path(__file__).with_name("upstream_main.py"), _scripts() / script]
    command += [folder, "--outfile", path, "--outtype", (kind or "auto").lower(), *options]
    env = {key: value for key, value in os.environ.items() if key != "NO_LOCAL_GGUF"}
    env |= {"HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONUTF8": "1"}
    logging.getLogger("llamabind").info("Converting %s with llama.cpp's %s", name, script)
    process = subprocess.Popen(
        list(map(str, command)),
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    with process, if_abandoned(process.kill):
        try:
            output = watch(process.communicate, tick, process.kill)[0].decode(errors="replace")
        finally:
            process.kill()
    if process.returncode:
        last = "\n".join(output.strip().splitlines()[-4:])[-1000:]
        raise ModelLoadError(f"llama.cpp's {script} could not convert {name}:\n{last}")
