import json

import pytest

import llamabind as lb
from tests.cli.test_commands import run
from tests.support import run_python


def test_inspect(quick):
    info = lb.inspect(quick.path)
    assert (info.architecture, info.parameters, info.quantization) == ("llama", 134_515_008, "Q8_0")
    assert "<|im_start|>" in info.chat_template
    assert {t.name: (t.type, t.shape) for t in info.tensors}["token_embd.weight"] == (
        "Q8_0",
        (576, 49152),
    )
    assert quick.layer_devices == ("cpu",) * 30


def test_the_command(quick):
    assert "134,515,008" in run("inspect", quick.path).stdout
    described = json.loads(run("inspect", quick.path, "--json", "--n-ctx", 512).stdout)
    assert described["memory"]["kv_cache"] == 512 * 30 * 2 * 192 * 2
    assert len(described["tensors"]) == 272


@pytest.mark.linux
@pytest.mark.parametrize(("n_ctx", "kv_type"), [(8192, "f16"), (4096, "q8_0")])
def test_the_estimate_is_what_the_process_then_holds(quick, n_ctx, kv_type):
    held = run_python(
        """
        import ctypes, mmap

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * 4096

        lb.Model(sys.argv[1], vocab_only=True).close()
        before = resident()
        ctx = lb.Model(sys.argv[1], device="cpu").context(n_ctx=int(sys.argv[2]), kv_type=sys.argv[3])
        # Loading read the whole file, and a step does not read what was copied, as it is for AMX.
        for line in open("/proc/self/maps"):
            if line.rstrip().endswith(os.path.realpath(sys.argv[1])):
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
        ctx.decode(range(0, 49152, 96))  # 512 tokens from all over the table of embeddings
        print(resident() - before)
    """,
        quick.path,
        n_ctx,
        kv_type,
    )
    estimate = lb.estimate(quick.path, n_ctx=n_ctx, kv_type=kv_type, device="cpu")
    assert estimate.total == estimate.devices["cpu"].total == pytest.approx(int(held), rel=0.1)
