from tests.engine.conftest import engine_class, llm, make  # noqa: F401
