"""The quick ways to a constraint's mask give the plain way's."""

import re

import pytest

import llamabind as lb
from llamabind.engine.prepare import constraints
from llamabind.engine.prepare.constraints import Compiler


@pytest.mark.parametrize(
    ("regex", "text"),
    [
        ("[a-z ]{40}", "the quick brown fox jumps over a lazy do"),
        ("[a-z]{1,35}!", "thequickbrownfoxjumpsoverthelazydog!"),
        ("[A-Za-y .]{33,}z", "The quick brown fox jumps over the laz"),
        ("([a-z]+ ){3}é", "a b c é"),
    ],
)
def test_slices_of_the_vocabulary_change_no_mask(shallow, monkeypatch, regex, text):
    sliced = Compiler(shallow._weights).matcher(None, regex)
    monkeypatch.setattr(constraints, "_WORD_SLICES", [])
    plain = Compiler(shallow._weights).matcher(None, regex)
    for token in shallow.tokenize(text, add_special=False):
        assert sliced.mask() == plain.mask()
        sliced.accept(token)
        plain.accept(token)
    assert sliced.mask() == plain.mask()


def test_beside_a_gpu_masks_are_computed_together(gpu, shallow, monkeypatch):
    batches, masks = [], Compiler.masks
    monkeypatch.setattr(Compiler, "masks", lambda *call: batches.append(call[1]) or masks(*call))
    wanted = [{"regex": f"[{letter}-z]{{30}}"} for letter in "aefw"]
    wanted += [{"schema": {"type": "number"}}, {"regex": "(a|b)forced text(c|d){9}"}, {}]

    def answers(**options):
        with lb.Engine(shallow.path, n_ctx=512, threads=2, **options) as llm:
            started = [llm.generate("Once", temperature=0, max_tokens=30, **w) for w in wanted]
            return [generation.result().text for generation in started]

    together = answers()
    assert max(map(len, batches)) > 2
    for constraint, text in zip(wanted, together, strict=True):
        assert re.fullmatch(constraint.get("regex", "(?s).+"), text)
    float(together[4])
    batches.clear()
    answers(device="cpu")
    assert not batches
