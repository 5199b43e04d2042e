"""llama.cpp's AMX matmuls, which a CPU that has AMX uses on request."""

import pytest

from llamabind.backend import system
from tests.support import SMOL, run_python

pytestmark = [
    pytest.mark.linux,
    pytest.mark.skipif("amx" not in system.available_kernels(), reason="needs AMX"),
]


@pytest.mark.parametrize("kernels", ["amx", "upstream"])
def test_a_prompt_runs_before_and_after_another_library_has_used_the_tiles(kernels):
    code = """
    import ctypes, mmap
    page = mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(bytes.fromhex("c4e27849c0 c3"))  # tilerelease and ret, as torch ends a matmul
    release_tiles = ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

    model = lb.Model(sys.argv[1], device="cpu")
    for _ in range(2):
        ctx = model.context(n_ctx=256, threads=1)
        ctx.decode(model.tokenize("The capital of Italy is Rome. The capital of France is"))
        print(model.detokenize([int(ctx.logits().argmax())]), flush=True)
        release_tiles()
    """
    printed = run_python(code, f"{SMOL}:Q8_0", env={"LLAMABIND_KERNELS": kernels})
    assert printed.split() == ["Paris", "Paris"]
