import pytest
from hypothesis import HealthCheck, settings

import llamabind as lb
from tests.support import SMOL, tiny_path

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smol():
    """SmolLM2-135M-Instruct at 16 bits."""
    with lb.Model(SMOL, device="cpu") as model:
        yield model


@pytest.fixture(scope="session")
def quick():
    """The same model at Q8_0, where exact figures do not matter."""
    with lb.Model(f"{SMOL}:Q8_0", device="cpu") as model:
        yield model


@pytest.fixture
def tiny():
    """A random Llama of two layers and 128 tokens."""
    with lb.Model(tiny_path("llama"), device="cpu") as model:
        yield model
