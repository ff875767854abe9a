"""Tells whether an answer is right: by exact match, by the value of a formula, or by a user's own test."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache

import numpy as np
import regex

from megatron_alive.base.plugins import call_plugin, load_plugin, plugin_fault
from megatron_alive.text.formulas import same_formula
from megatron_alive.text.matching import exact_match

Matcher = Callable[[str, str], Awaitable[bool]]
# A word that is no LaTeX command or its argument, and no function's name. Taken as a formula it would be a product.
_PROSE = regex.compile(r"(?<![\\{\p{L}])(?!(?:sqrt|sin|cos|tan|log|exp)\b)\p{L}{3,}")
_MATHS = regex.compile(r"[\d\\^+*/=√π]")
_OPERATOR = regex.compile(r"[+*^!×·÷]|(?<=[\w)}] ?)-|\\(?:times|cdot|div)")
_SYMBOL = regex.compile(r"(?<![\\\p{L}])(?!sqrt|sin|cos|tan|log|exp)\p{L}+")  # a variable or a unit
# A task's solutions often give the same answer, and one process judges them all.
_same_formula = lru_cache(maxsize=4096)(same_formula)


def built_in(name: str, keeps_case: bool, is_maths: bool = False, query: str = "") -> Matcher:
    """Returns the matcher `auto` or `exact`, for a task in a document of this kind."""

    async def matches(answer: str, target: str) -> bool:
        if exact_match(answer, target, keeps_case):
            return True
        # A worked solution is a chain of equal values, so one that the query shows must not pass for the hidden one.
        if name == "auto" and is_maths and "".join(answer.split()) not in "".join(query.split()):
            return await asyncio.to_thread(_is_respelled, answer, target)
        return False

    return matches


def _is_respelled(answer: str, target: str) -> bool:
    """Tells whether the answer is the target's formula in other notation, with no more left to work out."""
    if _PROSE.search(answer) or _PROSE.search(target) or not _MATHS.search(target):
        return False
    if set("".join(_SYMBOL.findall(answer))) != set("".join(_SYMBOL.findall(target))):
        return False
    if len(_OPERATOR.findall(answer)) > len(_OPERATOR.findall(target)):
        return False
    sides, target_sides = answer.split("="), target.split("=")
    return len(sides) == len(target_sides) and all(map(_same_formula, sides, target_sides))


def load_matcher(name: str) -> Matcher | None:
    """Returns the function that `selfplay.matcher` names, or None for a built-in one."""
    if ":" not in name:
        return None
    function = load_plugin(name)

    async def matches(answer: str, target: str) -> bool:
        verdict = await call_plugin("selfplay.matcher", function, answer, target)
        if not isinstance(verdict, bool | np.bool_):  # A score of -1.0, or the text "no", would count as right.
            cause = (
                f"returned {verdict!r:.80}, but must return True or False. For a reward, use selfplay.solver_reward."
            )
            raise plugin_fault("selfplay.matcher", cause, [answer, target])
        return bool(verdict)

    return matches
