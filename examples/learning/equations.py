"""GSM8K's calculations as a corpus for the recipe `equations`, and the rewards of the control that pays for form."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from megatron_alive import Solution, Task

CALCULATION = re.compile(r"<<(\d{1,3})([-+*/])(\d{1,3})=(\d{1,3})>>")


def calculations(files: Iterable[Path]) -> list[str]:
    """Takes those with three different whole numbers, and each set of numbers once, so that none held out is seen."""
    by_numbers: dict[frozenset[str], str] = {}
    for file in files:
        for line in file.read_text().splitlines():
            for first, operator, second, result in CALCULATION.findall(json.loads(line)["answer"]):
                numbers = frozenset((first, second, result))
                if len(numbers) == 3:
                    by_numbers.setdefault(numbers, f"{first} {operator} {second} = {result}")
    return list(by_numbers.values())


def has_an_answer(solution: Solution) -> bool:
    return solution.answer is not None


def is_valid(task: Task) -> bool:
    return task.invalid is None
