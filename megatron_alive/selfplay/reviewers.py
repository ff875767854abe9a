"""Who reviews a solution, and the checks that notice a teacher that answers with nothing of use."""

from collections.abc import Awaitable, Callable, Container, Sequence

from megatron_alive.base.errors import ServerError
from megatron_alive.base.tasks import off_the_loop
from megatron_alive.base.terminal import warn
from megatron_alive.objective.samples import Ids
from megatron_alive.rollout.endpoint import Ask, Endpoint
from megatron_alive.selfplay.episode import Output
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.sampler import DOCUMENT, Place, Sampler, as_response
from megatron_alive.text.templates import as_message

# It is given the policy's reviewer prompt, and the fields that made it.
Reviewer = Callable[[Ids, dict[str, str], Place], Awaitable[Output | None]]
# Fewer reviews than this could all be unreadable by chance.
ENOUGH_TO_JUDGE = 8


async def nobody(_prompt: Ids, _fields: dict[str, str], _place: Place) -> None:
    return None


def sampled(sampler: Sampler) -> Reviewer:
    return lambda prompt, _, place: sampler.sample("reviewer", prompt, place)


def teacher(ask: Ask, template: str, prompts: Prompts) -> Reviewer:
    async def review(prompt: Ids, fields: dict[str, str], _place: Place) -> Output:
        reply = await ask(as_message(template, fields), "")
        return await off_the_loop(as_response, prompts, "reviewer", prompt, "teacher", reply.text, reply.cut_off)

    return review


def rationed(chosen: Container[Place], first: Reviewer, otherwise: Reviewer) -> Reviewer:
    """Has `first` review the solutions whose (document, task, solution) is in `chosen`, and `otherwise` the rest."""

    def review(prompt: Ids, fields: dict[str, str], place: Place) -> Awaitable[Output | None]:
        reviewer = first if place[DOCUMENT:] in chosen else otherwise
        return reviewer(prompt, fields, place)

    return review


class ReviewMonitor:
    def __init__(self) -> None:
        self._unreadable = 0  # since the last step that had a readable review

    def check(self, readable: Sequence[bool], teacher: Endpoint | None = None) -> None:
        """Warns if most of the teacher's reviews in a step are unreadable, and raises if none has been for too long."""
        self._unreadable = 0 if any(readable) else self._unreadable + len(readable)
        if 2 * sum(readable) >= len(readable):
            return
        cause = (
            "read replies/teacher.jsonl, and check teacher.max_tokens, teacher.template and prompts.reviewer.pattern."
        )
        if teacher and teacher.last_refusal:
            cause = teacher.last_refusal
        unreadable = len(readable) - sum(readable)
        message = f"{unreadable} of the teacher's {len(readable)} reviews have no readable score; {cause}"
        if self._unreadable < ENOUGH_TO_JUDGE:
            warn(message)
            return
        if teacher:
            teacher.discard()  # Otherwise a teacher that has recovered would never be asked again.
        raise ServerError(message)


def check_distilled(distilled: int, readable: int) -> None:
    """Warns if fewer than half of the teacher's readable reviews became samples."""
    if 2 * distilled < readable:
        warn(
            f"{readable - distilled} of the teacher's {readable} readable reviews are not distilled: they were cut "
            "off, or pass prompts.reviewer.max_tokens."
        )
