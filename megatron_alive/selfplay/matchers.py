"""A user's own test of whether an answer is right."""

from collections.abc import Awaitable, Callable

import numpy as np

from megatron_alive.base.plugins import call_plugin, load_plugin, plugin_fault
from megatron_alive.text.matching import exact_match

Matcher = Callable[[str, str], Awaitable[bool]]


def exactly(case_sensitive: bool) -> Matcher:
    async def matches(answer: str, target: str) -> bool:
        return exact_match(answer, target, case_sensitive)

    return matches


def load_matcher(name: str) -> Matcher | None:
    """Returns the function that `selfplay.matcher` names, or None for exact match."""
    if name == "exact":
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
