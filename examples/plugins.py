"""A task source and an answer matcher of your own.

alive train quickstart selfplay.constructor=examples/plugins.py:last_word \
    selfplay.matcher=examples/plugins.py:nearly_equal run.dir=runs/plugins
"""

import re
from difflib import SequenceMatcher
from random import Random

from megatron_alive import Document


def last_word(document: Document, rng: Random) -> str | None:
    """Hides the end of a sentence. It is called M times for a document, each time with another seeded `rng`."""
    endings = re.findall(r"(\w+)[.!?]", document.text)
    return rng.choice(endings) if endings else None


def nearly_equal(answer: str, target: str) -> bool:
    """Forgives a small slip, such as a missing plural."""
    return SequenceMatcher(None, answer.casefold(), target.casefold()).ratio() >= 0.85
