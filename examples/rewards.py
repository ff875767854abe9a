"""Rewards of your own. See docs/guides/extending.md.

alive play quickstart selfplay.solver_reward=examples/rewards.py:partial_credit \
    selfplay.constructor_reward=examples/rewards.py:varied_tasks
"""

import asyncio
from difflib import SequenceMatcher

from megatron_alive import Solution, Task
from megatron_alive.rewards import length_penalty


def match_only(solution: Solution) -> float:
    """Ignores the reviewer's score. Its critiques still train the FCP term."""
    return float(solution.match)


def partial_credit(solution: Solution) -> dict[str, float]:
    """Adds a little for a near miss. The reward is the sum of the parts, and each becomes a metric."""
    likeness = SequenceMatcher(None, solution.answer or "", solution.target).ratio()
    return {"paper": solution.reward, "likeness": 0.2 * likeness}


def mild_length_penalty(solution: Solution) -> dict[str, float]:
    return length_penalty(solution, free_share=0.75, weight=0.3)


async def slow_check(solution: Solution) -> dict[str, float]:
    """Does its work in a thread, so that the other solutions are played meanwhile. A sandbox or an API fits here."""
    is_in_document = await asyncio.to_thread(solution.document.text.count, solution.answer or "\0")
    return {"paper": solution.reward, "from_document": 0.1 * bool(is_in_document)}


def varied_tasks(task: Task) -> dict[str, float]:
    """Penalises an invalid task, and one whose target another task of its document has too."""
    is_repeat = task.target is not None and any(other.target == task.target for other in task.others)
    return {"paper": task.reward, "invalid": -0.1 * bool(task.invalid), "repeat": -0.1 * is_repeat}
