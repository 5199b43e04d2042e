import pytest

import llamabind as lb


def test_an_old_keyword_gets_our_name_for_it(quick):
    with pytest.raises(TypeError, match="Use gpu_layers="):
        lb.Engine("absent.gguf", n_gpu_layers=-1)
    with pytest.raises(TypeError, match="first argument"):
        lb.Model(model_path="absent.gguf")
    with lb.Engine(quick, n_ctx=256) as llm, pytest.raises(TypeError, match="iterate it"):
        llm.chat("Hi", stream=True)
