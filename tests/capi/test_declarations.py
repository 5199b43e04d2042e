import re
import subprocess

import pytest

from llamabind.capi import _loader, ffi, lib
from tests.support import run_python

pytestmark = pytest.mark.linux
INCLUDE = _loader.folder() / "include"
PRELUDE = "".join(f'#include "{header.name}"\n' for header in sorted(INCLUDE.glob("*.h")))


def compile_c(source, *flags):
    command = ["cc", "-xc", "-std=gnu11", "-w", f"-I{INCLUDE}", *flags, "-"]
    done = subprocess.run(command, input=PRELUDE + source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_opaque(ctype):
    try:
        ffi.sizeof(ctype)  # cffi asserts if asked for an opaque struct's fields
    except ffi.error:
        return True
    return False


def test_every_symbol_resolves_as_a_process_first_lookup():
    failed = run_python(
        """
        from llamabind.capi import lib
        names = dir(lib)
        assert len(names) > 1500
        for name in names:
            if not os.fork():
                os._exit(0 if hasattr(lib, name) else 1)
            if os.wait()[1]:
                print(name)
    """,
        env={"OPENBLAS_NUM_THREADS": 1},
    )
    assert failed.split() == []


def test_every_function_that_the_compiler_sees_is_declared():
    code = compile_c("", "-E", "-P")
    called = set(re.findall(r"\b((?:llama|ggml|gguf|mtmd)_\w+)\s*\((?!\s*\*)", code))
    assert len(called) > 900
    assert called - set(dir(lib)) == {"ggml_threadpool_get_n_threads"}  # upstream never defines it


def test_every_numeric_macro_is_declared():
    macros = re.findall(
        r"#define ((?:LLAMA|GGML|GGUF|MTMD)_\w+) \(?-?\d", compile_c("", "-E", "-dM")
    )
    assert {"LLAMA_DEFAULT_SEED", "GGML_MAX_DIMS"} <= set(macros) <= set(dir(lib))
    assert lib.LLAMA_SESSION_MAGIC == lib.LLAMA_FILE_MAGIC_GGSN


def test_the_compiler_confirms_layouts_and_constants():
    typedefs, structs, unions = ffi.list_types()
    claims = [
        f"{name} == {value}" for name in dir(lib) if isinstance(value := getattr(lib, name), int)
    ]
    # To C this one is a variable, not a constant.
    claims = [c.replace("GGML_TENSOR_SIZE", "sizeof(struct ggml_tensor)") for c in claims]
    checked = set()
    for name in [*typedefs, *(f"struct {s}" for s in structs), *(f"union {u}" for u in unions)]:
        ctype = ffi.typeof(name)
        if ctype.kind in ("struct", "union") and not is_opaque(ctype):
            checked.add(name)
            claims += [
                f"sizeof({name}) == {ffi.sizeof(ctype)}",
                f"_Alignof({name}) == {ffi.alignof(ctype)}",
            ]
            for field, info in ctype.fields:
                claims.append(f"offsetof({name}, {field}) == {info.offset}")
                claims.append(f"sizeof((({name} *) 0)->{field}) == {ffi.sizeof(info.type)}")
    assert {
        "struct llama_context_params",
        "struct ggml_tensor",
        "struct mtmd_context_params",
    } <= checked
    compile_c("".join(f'_Static_assert({c}, "{c}");\n' for c in claims), "-fsyntax-only")


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="llama_nonsense"):
        _ = lib.llama_nonsense
