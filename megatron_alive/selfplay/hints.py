"""What a hinted term's slow copy is told of a task, beyond what the solver was."""

from collections.abc import Sequence
from dataclasses import replace

from megatron_alive.selfplay.episode import Solution
from megatron_alive.selfplay.masking import Masked
from megatron_alive.selfplay.sampler import Sampler


async def with_hints(solutions: Sequence[Solution], masked: Masked, policy: Sampler) -> tuple[Solution, ...]:
    """Gives each solution a prompt that holds another solution that matches, or else its own critique, if any."""
    hinted = []
    for solution in solutions:
        right = next((other for other in solutions if other.attempt.match and other is not solution), None)
        prompt = None
        if right:
            shown = right.attempt.output.without_thinking.strip()
            prompt = await policy.prompt("solution_hint", masked.fields | {"solution": shown})
        elif solution.attempt.critique:
            prompt = await policy.prompt("critique_hint", masked.fields | {"critique": solution.attempt.critique})
        hinted.append(replace(solution, hinted_prompt_ids=prompt))
    return tuple(hinted)
