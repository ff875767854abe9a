"""Generates the corpus `builtin:equations`.

python tools/equations.py > megatron_alive/corpus/equations.jsonl
"""

import json
import random
from itertools import product

SUMS = 500


def equations() -> list[str]:
    """No two have the same three numbers, so a held-out equation is never trained on in another arrangement."""
    rng = random.Random(0)
    products = [(a, "*", "/", b, a * b) for a, b in product(range(2, 13), [*range(2, 21), *range(25, 101, 5)])]
    sums = [(a, "+", "-", b, a + b) for a, b in product(range(2, 61), range(2, 21))]
    by_numbers = {}
    for a, forward, backward, b, result in products + rng.sample(sums, SUMS):
        first, second = rng.sample([a, b], 2)
        forms = f"{first} {forward} {second} = {result}", f"{result} {backward} {second} = {first}"
        if a != b:
            by_numbers[frozenset((a, b, result))] = rng.choice(forms)
    return rng.sample(list(by_numbers.values()), len(by_numbers))


if __name__ == "__main__":
    for text in equations():
        print(json.dumps({"text": text}))
