import pytest

from tests.support import MEMORY_KINDS, ROOT, run_python

pytestmark = pytest.mark.posix


def interrupts(call, *args):
    # Python reports an interrupt that lands in a finalizer, and goes on.
    code = f"""
        sys.unraisablehook = lambda report: (
            report.exc_type is KeyboardInterrupt or sys.__unraisablehook__(report)
        )
        import tests.core.interrupts as here
        print(here.{call})
    """
    return int(run_python(code, *args, cwd=ROOT, timeout=1500))


def test_every_object_is_usable_after_5000_interrupts():
    assert interrupts("interrupt_everything(5000)") == 5000


@pytest.mark.parametrize("kind", MEMORY_KINDS)
@pytest.mark.parametrize(
    "examples", [10, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])]
)
def test_a_context_s_sequences_under_edits_and_interrupts(kind, examples, tmp_path):
    assert interrupts(f"run_edits(*sys.argv[1:], {examples})", kind, tmp_path / "state") > examples
