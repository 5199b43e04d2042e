import copy
import pickle
import pydoc
from unittest import mock

import numpy as np
import pytest

import llamabind as lb
from llamabind import keyword_hints
from llamabind.testing import scripted_engine
from tests.support import tiny_path


def test_an_old_keyword_gets_our_name_for_it(quick):
    with pytest.raises(TypeError, match="Use gpu_layers="):
        lb.Engine("absent.gguf", n_gpu_layers=-1)
    with pytest.raises(TypeError, match="first argument"):
        lb.Model(model_path="absent.gguf")
    with lb.Engine(quick, n_ctx=256) as llm, pytest.raises(TypeError, match="iterate it"):
        llm.chat("Hi", stream=True)


@pytest.fixture(scope="module")
def llm():
    with scripted_engine(["Hi"] * 9, n_ctx=256) as engine:
        yield engine


def test_an_engine_says_what_to_call_instead(llm):
    for name, hint in [
        ("create_chat_completion", r"chat\(messages\).result\(\)"),
        ("create_completion", r"generate\(prompt\).result\(\)"),
        ("create_embedding", "Embedder"),
    ]:
        with pytest.raises(AttributeError, match=f"no attribute '{name}'. .*{hint}"):
            getattr(llm, name)
    with pytest.raises(TypeError, match=r"not callable. Use .*generate\(prompt\)"):
        llm("Hello", max_tokens=1)
    with pytest.raises(TypeError, match=r"not callable. .*Engine\(model\)"):
        llm.model("Hello")


@pytest.mark.parametrize(
    ("kind", "name", "hint"),
    [
        (lb.IsolatedEngine, "create_completion", "generate"),
        (lb.Model, "chat", r"Engine\(model\)"),
        (lb.Embedder, "encode", r"embed\(texts\)"),
        (lb.Reranker, "predict", r"score\(query, documents\)"),
        (lb.Classifier, "classify", r"predict\(texts\)"),
    ],
)
def test_each_class_has_its_own_hints(kind, name, hint):
    with pytest.raises(AttributeError, match=hint):
        getattr(kind.__new__(kind), name)
    with pytest.raises(AttributeError, match=rf"Call {kind.__name__}\('owner/repo'\)"):
        kind.from_pretrained("owner/repo")


def test_ollama_s_options_are_not_taken_for_our_own(llm):
    for method in (llm.chat, llm.generate, llm.chat_tokens):
        with pytest.raises(TypeError, match="a keyword of its own"):
            method("Hi", options={"num_predict": 2})


def test_a_limit_cannot_be_set_as_in_sentence_transformers():
    with lb.Embedder(tiny_path("llama"), pooling="last", threads=1) as embedder:
        with pytest.raises(AttributeError, match="max_tokens="):
            embedder.max_seq_length = 8
        with pytest.raises(TypeError, match="dimensions="):
            embedder.embed(["a"], truncate_dim=8)


def test_no_hint_is_for_a_name_that_exists():
    for owner, hints in keyword_hints.ATTRIBUTES.items():
        thing = {"llamabind": lb, "Frontend": lb.Engine}.get(owner) or getattr(lb, owner)
        assert not {name for name in hints if name[0] != "_"} & set(dir(thing))


def test_the_package_names_its_own_class():
    with pytest.raises(AttributeError, match=r"no attribute 'Llama'. Use llamabind.Engine"):
        _ = lb.Llama


def test_a_generation_and_a_result_say_where_the_text_is(llm):
    generation = llm.chat("Hello")
    with pytest.raises(AttributeError, match=r"result\(\)"):
        _ = generation.text
    for answer in (generation, next(generation), generation.result()):
        with pytest.raises(TypeError, match=r"not subscriptable. .*\.text"):
            answer["choices"]
        with pytest.raises(AttributeError, match=r"\.text"):
            _ = answer.choices


def test_a_value_that_means_a_default_elsewhere_gets_a_hint(llm):
    with pytest.raises(lb.InvalidInputError, match=r"not 0\. Leave it out"):
        lb.Engine("absent.gguf", n_ctx=0)
    for name in ("max_tokens", "seed", "top_k"):
        with pytest.raises(lb.InvalidInputError, match=r"not -1\. (Leave it out|Use 0)"):
            llm.chat("Hello", **{name: -1})
    with pytest.raises(lb.InvalidInputError, match="number of alternatives"):
        llm.chat("Hello", logprobs=True)
    with pytest.raises(lb.InvalidInputError, match=r"not 99999999999\.$"):
        llm.chat("Hello", max_tokens=99999999999)


def test_hints_leave_pythons_protocols_alone(llm):
    result = llm.chat("Hello").result()
    assert not any(hasattr(x, "from_pretrained") for x in (llm, lb.Engine))
    assert "from_pretrained" not in dir(llm)
    assert not hasattr(result, "choices")
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == result
    assert not np.iterable(result)
    assert np.array([result, result]).shape == (2,)
    assert "Chat and generation" in pydoc.render_doc(lb.Engine)
    double = mock.create_autospec(lb.Reranker, instance=True)
    assert hasattr(double, "score")
    assert not hasattr(double, "predict")


def test_an_attribute_error_inside_a_property_is_not_hidden():
    class Mine(lb.Engine):
        @property
        def encode(self):
            return self.misspelt

    with pytest.raises(AttributeError, match=r"no attribute 'misspelt'$"):
        _ = Mine.__new__(Mine).encode


def test_an_engine_is_not_taken_for_a_function(llm):
    for options in ({"tools": [llm]}, {"sampler": [llm]}, {"logits_processor": llm}):
        with pytest.raises(lb.InvalidInputError, match="must be a"):
            llm.chat("Hello", **options)
    with pytest.raises(lb.InvalidInputError, match="not ScriptedEngine"):
        lb.Model("absent.gguf", progress=llm)
