"""The words in a formula. The pairs are model-written."""

import asyncio

import pytest

from megatron_alive.rewards import math_verify
from tests.evaluation.test_scoring import is_right

DIFFERENT = [
    ("CAB", "ABC"), ("silent", "listen"), ("on", "no"), ("C A B", "A B C"), (r"\angle BAC", r"\angle ABC"),
    ("IV", "VI"), ("man bites dog", "dog bites man"), ("2 god", "2 dog"),
    (r"7\text{ thousand}", r"7\text{ million}"), (r"7\text{ million}", "7"), ("7", "7 billion"),
    (r"\frac12\text{ million}", r"\frac12"), (r"7\text{ kg}", r"7\text{ cm}"), ("7 km", "7 m"),
    (r"7\text{ cm}^2", r"7\text{ cm}^3"), (r"7\text{ km north}", r"7\text{ km south}"),
    (r"7\text{ p.m.}", r"7\text{ am}"),
    (r"7\text{ and a half}", "7"), (r"7\text{ squared}", "7"), (r"\$7", r"7\text{ cents}"),
    (r"7\text{ hours } 5\text{ minutes}", r"7\text{ hours } 45\text{ minutes}"),
    (r"30^\circ\text{F}", r"30^\circ\text{C}"), ("7t", "7"), ("a+2c", "a+2d"),
]  # fmt: skip
SAME = [
    ("yx", "xy"), ("2zyx", "2xyz"), ("CD + AB", "AB + CD"), (r"\text{Even}", r"\text{even}"), ("even", r"\text{even}"),
    (r"7.5\text{ million}", "7500000"), (r"7\text{ million dollars}", r"\$7,000,000"),
    (r"7000\text{ thousand}", "7 million"), (r"7\text{ months}", "7"),
    (r"7\text{ cm}", "7"), ("7", r"7\text{ students}"), ("7 cm", r"7\text{ centimetres}"), ("7m", r"7\text{ m}"),
    (r"7\text{ square inches}", r"7\mbox{ in}^2"), (r"7^\circ", r"7\text{ degrees}"), ("AB = 7", "7"),
    (r"1\text{ or }2", "2, 1"), (r"3\text{ more pens}", "3"), (r"\frac{x}{2}", "0.5x"), ("5i + 6", "6 + 5i"),
]  # fmt: skip


@pytest.mark.parametrize(("answer", "reference"), DIFFERENT + SAME)
def test_words_count_towards_a_formulas_value(answer, reference):
    assert asyncio.run(math_verify(answer, reference)) == ((answer, reference) in SAME)


@pytest.mark.parametrize("output", [r"\boxed{7\text{ million}}", "The answer is 7 million hens.", "So 7 million."])
def test_a_stated_number_keeps_its_scale(output):
    assert is_right("gsm8k", output, "7000000") and not is_right("gsm8k", output, "7")
