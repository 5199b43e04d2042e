"""Write the cffi module for a library folder, from the headers in it. Needs no compiler."""

import io
import json
import re
import sys
from pathlib import Path

import cffi
import pcpp

ROOTS = ("llama.h", "gguf.h", "ggml-backend.h", "mtmd.h", "mtmd-helper.h", "llamabind.h")
# No library exports these: a static constant, and a function that upstream never defines.
NOT_SYMBOLS = r"static const size_t GGML_TENSOR_SIZE[^;]*;|[^;]*ggml_threadpool_get_n_threads[^;]*;"


class Preprocessor(pcpp.Preprocessor):  # type: ignore[misc]
    """pcpp, which leaves out the headers that it cannot find."""

    def on_include_not_found(self, *_: object) -> None:
        # Only system headers are absent, and cffi knows their types.
        raise pcpp.OutputDirective(pcpp.Action.IgnoreAndRemove)


def preprocess(include: Path, source: str) -> str:
    preprocessor = Preprocessor()
    preprocessor.line_directive = None
    preprocessor.assume_encoding = "utf-8"  # and not the machine's code page
    preprocessor.add_path(str(include))
    preprocessor.define(f"UINTPTR_MAX {sys.maxsize * 2 + 1:#x}")
    preprocessor.parse(source)
    text = io.StringIO()
    preprocessor.write(text)
    if preprocessor.return_code:
        sys.exit("The headers could not be preprocessed.")
    return text.getvalue()


def declarations(include: Path) -> str:
    macros = {
        name
        for header in include.glob("*.h")
        for name in re.findall(r"^\s*#\s*define\s+([A-Z]\w+)[ \t]", header.read_text("utf-8"), re.M)
    }
    source = "".join(f'#include "{root}"\n' for root in ROOTS)
    source += "".join(f'@ "{name}" {name}\n' for name in sorted(macros))
    code, *expansions = preprocess(include, source).split("@")
    code = re.sub(r"\b_Noreturn\b", "", code)
    # cffi cannot evaluate sizeof in an array's length.
    code = re.sub(r"sizeof\((\w+)\)", lambda match: str(cffi.FFI().sizeof(match[1])), code)
    code = re.sub(NOT_SYMBOLS, "", code)
    for expansion in expansions:
        if number := re.fullmatch(
            r'\s*"(\w+)"\s+\(?(-?(?:0x[\da-fA-F]+|\d+))[uU]?\)?\s*', expansion
        ):
            code += f"\n#define {number[1]} {number[2]}"
    return code + "\n"


def main(folder: Path, output: Path) -> None:
    code = declarations(folder / "include")
    ffi = cffi.FFI()
    ffi.cdef(code, override=True)  # the headers repeat some typedefs
    ffi.cdef(f"#define GGML_TENSOR_SIZE {ffi.sizeof('struct ggml_tensor')}")
    ffi.set_source("llamabind.capi._ffi", None)
    ffi.emit_python_code(str(output))
    headers = json.loads((folder / "build.json").read_text())["headers"]
    with output.open("a") as module:
        module.write(f"\nHEADERS = {headers!r}\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
