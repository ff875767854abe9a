"""GSM8K's calculations as corpora, singly and in pairs, and the rewards of the control that pays for form."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import combinations
from pathlib import Path

from megatron_alive import Solution, Task

CALCULATION = re.compile(r"<<(\d{1,3})([-+*/])(\d{1,3})=(\d{1,3})>>")


def _solutions(files: Iterable[Path]) -> Iterator[list[tuple[str, str, str, str]]]:
    """Yields the calculations of each worked solution."""
    for file in files:
        for line in file.read_text().splitlines():
            yield CALCULATION.findall(json.loads(line)["answer"])


def calculations(files: Iterable[Path]) -> list[str]:
    """Takes those with three different whole numbers, and each set of numbers once, so that none held out is seen."""
    by_numbers: dict[frozenset[str], str] = {}
    for solution in _solutions(files):
        for first, operator, second, result in solution:
            numbers = frozenset((first, second, result))
            if len(numbers) == 3:
                by_numbers.setdefault(numbers, f"{first} {operator} {second} = {result}")
    return list(by_numbers.values())


def chained_calculations(files: Iterable[Path]) -> list[str]:
    """Puts a calculation, in brackets, in the place of its result in a later one: `(8 * 3) - 4 = 20`.

    It takes those with four different numbers, each set once. Without a subtraction or a division they are too easy.
    """
    by_numbers: dict[frozenset[str], str] = {}
    for solution in _solutions(files):
        for (first, inner, second, value), (left, outer, right, result) in combinations(solution, 2):
            numbers = frozenset((first, second, right if left == value else left, result))
            if (left == value) != (right == value) and len(numbers) == 4 and {inner, outer} & {"-", "/"}:
                left, right = (f"({first} {inner} {second})" if own == value else own for own in (left, right))
                by_numbers.setdefault(numbers, f"{left} {outer} {right} = {result}")
    return list(by_numbers.values())


def has_an_answer(solution: Solution) -> bool:
    return solution.answer is not None


def is_valid(task: Task) -> bool:
    return task.invalid is None
