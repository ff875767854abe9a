import asyncio

import pytest

from megatron_alive import Document
from megatron_alive.base.errors import UserError
from megatron_alive.selfplay.matchers import load_matcher


def verdict(tmp_path, source):
    (tmp_path / "own.py").write_text(f"import numpy\n{source}\n")
    return asyncio.run(load_matcher(f"{tmp_path / 'own.py'}:match")("a", "b"))


@pytest.mark.parametrize("kind", ["def", "async def"])
@pytest.mark.parametrize(("value", "expected"), [("True", True), ("a == b", False), ("numpy.int8(1) > 0", True)])
def test_a_boolean_is_the_verdict(tmp_path, kind, value, expected):
    assert verdict(tmp_path, f"{kind} match(a, b): return {value}") is expected


@pytest.mark.parametrize("value", ["-1.0", "0.2", "1", "'no'", "None", "[False]", "{'score': 0}"])
def test_anything_else_is_refused(tmp_path, value):
    with pytest.raises(UserError, match=r"must return True or False.*reward"):
        verdict(tmp_path, f"def match(a, b): return {value}")


@pytest.mark.parametrize(
    ("answer", "target", "by_value"),
    [
        ("\\dfrac{1}{2}", "\\frac{1}{2}", True),
        ("0.5", "\\frac12", True),
        ("\\frac{1}{3}", "\\frac{1}{2}", False),
        ("x = \\dfrac{3}{4}", "x = \\frac{3}{4}", True),
        ("17*23", "391", False),
        ("\\frac{6}{8}", "\\frac{3}{4}", False),  # The query shows it.
        ("5 kg", "5 cm", False),
        ("1 = 1", "3 + 4 = 7", False),
        ("10", "x + y = 10", False),
        ("2 dog", "2 god", False),  # as products of letters they would be equal
    ],
)
def test_only_documents_of_the_maths_presets_match_by_value(scripted, answer, target, by_value):
    def script(prompt):
        return f"<answer>{answer}</answer>" if "<passage>" in prompt else f"<span>{target}</span>"

    def matches(*settings, is_maths):
        document = Document(
            f"From \\frac{{6}}{{8}} and a long derivation we find {target} as the result.", is_maths=is_maths
        )
        sizes = "no-reviewer", "paper", "selfplay.tasks_per_document=2", "selfplay.solutions_per_task=2"
        return scripted(script, *sizes, *settings, documents=[document]).metrics["accuracy"] == 1

    assert matches(is_maths=True) == by_value
    assert not matches(is_maths=False) and not matches("selfplay.matcher=exact", is_maths=True)
