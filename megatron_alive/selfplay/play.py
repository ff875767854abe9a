"""Construct, solve, review. No role waits for more than its own input."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from megatron_alive.config.schema import SelfPlayConfig
from megatron_alive.objective.advantages import advantages
from megatron_alive.objective.samples import Ids
from megatron_alive.rollout.request import Completion, Request
from megatron_alive.selfplay import rewards
from megatron_alive.selfplay.episode import Attempt, Episode, Output, Solution, Task
from megatron_alive.selfplay.masking import Invalid, Masked, Masker
from megatron_alive.selfplay.matching import exact_match
from megatron_alive.selfplay.parsing import Review, read_last, read_review, spoken
from megatron_alive.selfplay.prompts import Prompts

Generate = Callable[[Request], Awaitable[Completion]]
# The run's seed, the step, the document, then the task and the solution: names one output, and so seeds it.
Place = tuple[int, ...]
DOCUMENT = 2


class SelfPlay:
    def __init__(self, config: SelfPlayConfig, prompts: Prompts, generate: Generate, context: int) -> None:
        self._config, self._prompts, self._generate, self._context = config, prompts, generate, context

    async def play(self, documents: Sequence[str], seed: int, step: int) -> list[Episode]:
        return await asyncio.gather(*(self._episode(text, (seed, step, d)) for d, text in enumerate(documents)))

    async def _episode(self, document: str, place: Place) -> Episode:
        config = self._config
        masker = Masker(document, config.mask, config.max_masked_share, config.case_sensitive)
        prompt = np.array(self._prompts.build("constructor", document=document), np.int32)
        tasks = await asyncio.gather(
            *(self._task(prompt, masker, (*place, i)) for i in range(config.tasks_per_document))
        )
        return Episode(document, tuple(tasks), tuple(advantages([task.reward for task in tasks])))

    async def _task(self, prompt: Ids, masker: Masker, place: Place) -> Task:
        config = self._config
        output = await self._sample("constructor", prompt, place)
        masked = masker.hide(self._read("constructor", output))
        if isinstance(masked, Invalid):
            return Task(output, masked, (), 0.0)
        query_fields = {"query": masked.query, "mask": masked.mask, "lead_in": masked.lead_in}
        solver_prompt = self._prompt("solver", query_fields)
        if solver_prompt is None:
            return Task(output, Invalid.OVERLONG, (), 0.0)
        attempts = await asyncio.gather(
            *(self._attempt(solver_prompt, masked, query_fields, (*place, j)) for j in range(config.solutions_per_task))
        )

        is_long = len(self._prompts.tokenizer.encode(masked.target)) >= config.long_target_tokens
        score_weight = config.score_weight_long if is_long else config.score_weight_short
        soft = rewards.soft_rewards([a.answer is not None for a in attempts], [a.score for a in attempts])
        earned = [rewards.solver_reward(a.match, v, score_weight) for a, v in zip(attempts, soft, strict=True)]
        solutions = tuple(map(Solution, attempts, earned, advantages(earned)))
        accuracy = rewards.accuracy([attempt.match for attempt in attempts])
        return Task(output, masked, solutions, rewards.constructor_reward(accuracy))

    async def _attempt(self, prompt: Ids, masked: Masked, query_fields: dict[str, str], place: Place) -> Attempt:
        output = await self._sample("solver", prompt, place)
        answer = self._read("solver", output)
        match = answer is not None and exact_match(answer, masked.target, self._config.case_sensitive)

        shown = {"solution": output.text, "answer": answer or "", "target": masked.target}
        reviewer_prompt = self._prompt("reviewer", query_fields | shown)
        review_output, review, fcp_prompt = None, Review("", None), None
        if reviewer_prompt is not None:
            review_output = await self._sample("reviewer", reviewer_prompt, place)
            review = read_review(
                self._prompts.config.reviewer.pattern,
                spoken(review_output.text, self._prompts.starts_in_thought("reviewer")),
                reviewed="\n".join([masked.query, masked.target, output.text, ""]),
                cut_off=review_output.cut_off,
            )
        if review.score is not None:
            fcp_prompt = self._prompt("fcp", query_fields | {"critique": review.critique})
        return Attempt(output, answer, match, review_output, review.critique, review.score, fcp_prompt)

    def _prompt(self, role: str, fields: dict[str, str]) -> Ids | None:
        """None if it leaves no room for the response: text can take more tokens than were sampled to write it."""
        ids = self._prompts.build(role, **fields)
        return (
            np.array(ids, np.int32)
            if len(ids) + self._prompts.config.responder(role).max_tokens <= self._context
            else None
        )

    def _read(self, role: str, output: Output) -> str | None:
        text = spoken(output.text, self._prompts.starts_in_thought(role))
        return read_last(self._prompts.config.responder(role).pattern, text)

    async def _sample(self, role: str, prompt: Ids, place: Place) -> Output:
        settings, tokenizer = self._prompts.config.responder(role), self._prompts.tokenizer
        completion = await self._generate(
            Request(
                prompt_ids=prompt,
                max_tokens=settings.max_tokens,
                temperature=self._config.temperature,
                seed=int.from_bytes(hashlib.sha256(repr((role, place)).encode()).digest()[:7]),
                stop_ids=tokenizer.stop_ids,
                stop_texts=() if self._prompts.chat else settings.stop,
                affinity=place[DOCUMENT],
            )
        )
        text = tokenizer.decode(completion.ids.tolist())
        return Output(prompt, completion.ids, completion.logprobs, text, completion.cut_off)
