import contextlib

import pytest

import llamabind as lb
from llamabind.engine.speculation.planner import DraftPlanner


@pytest.fixture(scope="module")
def engine_class():
    """Modules about behaviour override this, to run against both classes."""
    return lb.Engine


@pytest.fixture
def always(monkeypatch):
    """Draft whatever it costs."""
    monkeypatch.setattr(DraftPlanner, "length", lambda self, kind, limit, *_: (min(limit, 5), 1.0))


def build(engine_class, model, **options):
    return engine_class(model if engine_class is lb.Engine else model.path, **options)


@pytest.fixture
def make(engine_class, quick):
    """Makes engines, on the quick model unless given another, and closes them."""
    with contextlib.ExitStack() as stack:
        yield lambda model=quick, **options: stack.enter_context(
            build(engine_class, model, **{"n_ctx": 2048} | options)
        )


@pytest.fixture(scope="module")
def llm(engine_class, quick):
    with build(engine_class, quick, n_ctx=4096) as engine:
        yield engine
