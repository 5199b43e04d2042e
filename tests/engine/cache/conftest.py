import pytest

from llamabind.engine.cache.saved import Speed


@pytest.fixture(autouse=True)
def copying_is_free(monkeypatch):
    """A tiny model can be evaluated as fast as it is copied, and no test is to depend on that race."""
    monkeypatch.setattr(Speed, "seconds", lambda self, size: 0.0)
