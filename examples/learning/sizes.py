"""Generated documents that list five of twelve animals, and then list them again from the smallest to the largest.

    pig ant whale cat frog sorted ant frog cat pig whale

A task hides the end of the second list, so each step of its answer picks the smallest animal that is left.
"""

import random
from itertools import combinations

from megatron_alive import Document

ANIMALS = "ant bee frog rat cat fox dog pig cow rhino elephant whale".split()  # noqa: SIM905
ORDINALS = "first", "second", "third", "fourth", "fifth"
STEPS = len(ORDINALS)


def all_documents() -> list[str]:
    """Each choice of animals occurs once, so no held-out answer is ever seen in training."""
    rng = random.Random(0)
    return [document(rng.sample(chosen, STEPS), list(chosen)) for chosen in combinations(ANIMALS, STEPS)]


def document(given: list[str], ordered: list[str]) -> str:
    return " ".join([*given, "sorted", *ordered])


def last_steps(text: str, steps: int) -> str:
    return " ".join(text.split()[-steps:])


def whole_list(document: Document, _rng: random.Random) -> tuple[str, str]:
    """A task source for the held-out masks."""
    given, _, ordered = document.text.partition(" sorted ")
    return f"{given} sorted _", ordered


def critique(steps_passed: int, is_sound: bool) -> str:
    return " ".join(["ok"] * steps_passed + ["sound" if is_sound else ORDINALS[steps_passed]])


def review(answer: str, target: str) -> str:
    """Checks each step against the target's up to the first wrong one, and scores the fraction that passed.

    An example is `ok ok third 0.4`. It only compares words, and needs no knowledge of the sizes.
    """
    given, right = answer.split(), target.split()
    steps, passed = min(STEPS, len(right)), 0
    while passed < steps - 1 and given[passed : passed + 1] == right[passed : passed + 1]:
        passed += 1
    score = 1 if given == right else round(passed / steps, 1)
    return f"{critique(passed, given == right)} {score:g}"
