import contextlib

import pytest

import llamabind as lb


@pytest.fixture
def make(quick):
    """Makes engines on the quick model, and closes them."""
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(lb.Engine(quick, **{"n_ctx": 2048} | options))


@pytest.fixture(scope="module")
def llm(quick):
    with lb.Engine(quick, n_ctx=4096) as engine:
        yield engine
