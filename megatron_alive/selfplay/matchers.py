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
# A task's solutions often give the same answer, and one process judges them all.
_same_formula = lru_cache(maxsize=4096)(same_formula)


def built_in(name: str, keeps_case: bool, is_maths: bool = False) -> Matcher:
    """Returns the matcher `auto` or `exact`, for a document of this kind."""

    async def matches(answer: str, target: str) -> bool:
        if exact_match(answer, target, keeps_case):
            return True
        if name == "auto" and is_maths and _is_formula(answer) and _is_formula(target):
            return await asyncio.to_thread(_same_formula, answer, target)
        return False

    return matches


def _is_formula(text: str) -> bool:
    return bool(_MATHS.search(text)) and not _PROSE.search(text)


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
