import asyncio
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from megatron_alive import Document
from megatron_alive.base.errors import PluginError
from megatron_alive.rewards import math_verify
from megatron_alive.selfplay.episode import Attempt, Episode, Output, Solution, Task
from megatron_alive.selfplay.masking import Invalid, Masked
from megatron_alive.selfplay.metrics import selfplay_metrics
from megatron_alive.selfplay.own_rewards import OwnRewards

EXAMPLES = Path(__file__).parents[2] / "examples"


def output(text, tokens):
    return Output("policy", text, text, ids=np.zeros(tokens, np.int32))


def solution(answer, tokens, reward):
    attempt = Attempt(output(f"So {answer}.", tokens), answer, answer == "rain", None, "", None, None, False)
    return Solution(attempt, reward, advantage=0.0)


SOLVED = Task(
    output("rain", 2), Masked("It will _.", "rain", "_"), (solution("rain", 100, 1.0), solution("snow", 10, 0.0)), 0.5
)
EPISODE = Episode(Document("It will rain."), (SOLVED, SOLVED, Task(output("?", 1), Invalid.ABSENT, (), 0.0)), (0, 0, 0))


def rewarded(**functions):
    rewards = OwnRewards(**functions, solver_tokens=100, constructor_tokens=2)
    return asyncio.run(rewards.applied_to(EPISODE)).with_advantages()


def own(tmp_path, body):
    (tmp_path / "own.py").write_text(f"import numpy, sys\ndef reward(given): {body}\n")
    return f"{tmp_path / 'own.py'}:reward"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("megatron_alive.rewards:length_penalty", [0, 0]),
        (f"{EXAMPLES}/rewards.py:mild_length_penalty", [0.7, 0]),
        (f"{EXAMPLES}/rewards.py:match_only", [1, 0]),
        (f"{EXAMPLES}/rewards.py:partial_credit", [1.2, 0.05]),
        (f"{EXAMPLES}/rewards.py:slow_check", [1.1, 0]),
        (f"{EXAMPLES}/verl_reward.py:reward", [1, -1]),
    ],
)
def test_the_shipped_solver_rewards_by_hand(function, expected):
    task = rewarded(solver=function).tasks[0]
    assert [solution.reward for solution in task.solutions] == pytest.approx(expected)
    assert task.has_spread == (expected[0] != expected[1]) and task.reward == 0.5


def test_a_constructors_reward_sees_the_other_tasks_and_leaves_the_rates_alone():
    episode = rewarded(constructor=f"{EXAMPLES}/rewards.py:varied_tasks")
    assert [task.reward for task in episode.tasks] == pytest.approx([0.4, 0.4, -0.1])
    assert episode.advantages[0] > 0 > episode.advantages[2]
    metrics = selfplay_metrics([episode])
    assert metrics["reward/constructor/repeat"] == pytest.approx(-0.2 / 3)
    assert (metrics["length/solver"], metrics["length/reviewer"]) == (55, None)
    never_rewarded = replace(episode, tasks=tuple(replace(task, reward=-1) for task in episode.tasks))
    assert selfplay_metrics([never_rewarded])["rate/usable"] == pytest.approx(2 / 3)


@pytest.mark.parametrize("value", ["given.match", "numpy.float32(1)", "numpy.int8(1) > 0", "{'a': 1, 'b c': False}"])
def test_any_kind_of_number_serves(tmp_path, value):
    reward = rewarded(solver=own(tmp_path, f"return {value}")).tasks[0].solutions[0].reward
    assert reward == 1 and type(reward) is float


@pytest.mark.parametrize(
    "body",
    [
        "return None", "return '1'", "return float('inf')", "return float('nan')", "return 10**400", "return [1]",
        "return {}", "return {'a': None}", "return {'a/b': 1}", "return {1: 1}", "return {'a': 1e308, 'b': 1e308}",
        "return {str(n): 0 for n in range(99)}", "raise KeyError('x')", "sys.exit(0)",
    ],
)  # fmt: skip
def test_anything_else_names_the_setting_and_the_input(tmp_path, body):
    with pytest.raises(PluginError, match=r"(?s)^selfplay.solver_reward r.*Solution\(text='So rain.', answer='rain'"):
        rewarded(solver=own(tmp_path, body))


@pytest.mark.slow
def test_math_verify_matches_by_value():
    pairs = [("0.5", "\\frac{1}{2}"), ("2x + 2", "2(x+1)"), ("0.6", "\\frac{1}{2}")]
    assert [asyncio.run(math_verify(*pair)) for pair in pairs] == [True, True, False]
