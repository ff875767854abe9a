"""Evaluation during training: before the first step, every so many steps, and after the last."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron_alive.base.errors import RankError, RunError, ServerError
from megatron_alive.base.intervals import in_words
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import in_thread, run_with_checks
from megatron_alive.base.terminal import say, warn
from megatron_alive.config.benchmarks import HELD_OUT
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.heldout_scores import HeldOutScores
from megatron_alive.driver.inputs import Inputs
from megatron_alive.driver.policies import Policies
from megatron_alive.evaluation.answer_keys import (
    answers_key,
    key_differences,
    own_serving,
    read_key,
    usual_protocol,
    write_key,
)
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.evaluation.evaluator import Evaluator
from megatron_alive.evaluation.exposure import TRAINED_ON
from megatron_alive.evaluation.programs import judge_programs
from megatron_alive.evaluation.results import (
    CHANGE,
    Answer,
    both_answered,
    both_answered_in_words,
    difference,
    summarise,
)
from megatron_alive.evaluation.self_correction import self_correction_in_words
from megatron_alive.records.recorder import Recorder


async def answer_all(policies: Policies, evaluator: Evaluator, eval_set: EvalSet, file: Path) -> list[Answer]:
    """Has the policy answer every question. If it loses all its servers, it goes on with restarted ones."""
    return await policies.despite_losses(partial(evaluator.answer_all, eval_set, file), f"during {eval_set.name}")


@dataclass(frozen=True)
class Answered:
    """The answers that a step's weights gave to one evaluation set."""

    name: str
    step: int
    answers: list[Answer]
    seconds: float


class PeriodicEvaluation:
    def __init__(
        self, inputs: Inputs, policies: Policies, recorder: Recorder, checkpoints: Checkpoints, stop: Stop
    ) -> None:
        self._inputs = inputs
        self._folder = folder = inputs.folder
        self._policies = policies
        self._recorder = recorder
        self._checkpoints = checkpoints
        self._stop = stop
        self._held_out = HeldOutScores(folder)
        self._done = {(line["step"], line["name"]) for line in folder.read_evaluations()}
        for eval_set in self._inputs.eval_sets:
            if eval_set.protocol and eval_set.name not in (HELD_OUT, TRAINED_ON):  # Its judge may have been found.
                say(eval_set.describe())
            self._warn_of_another_judge(eval_set)
        if inputs.eval_sets and inputs.config.rollout.quantization != "none":
            say("This run's scores are of the servers' FP8 weights. `alive eval` scores the trained ones.")

    def _scored_steps(self, eval_set: EvalSet) -> list[int]:
        return [step for step, name in self._done if name == eval_set.name]

    def _warn_of_another_judge(self, eval_set: EvalSet) -> None:
        """A user's judge may be mended in mid-run, but the scores before and after that do not compare."""
        last = max(self._scored_steps(eval_set), default=0)
        key = read_key(self._folder.answers_file(last, eval_set.name))
        if key and self._scored_steps(eval_set) and key.get("judge") != eval_set.protocol.get("judge"):
            warn(f"The judge of {eval_set.name} has changed. Its scores up to step {last} are the earlier judge's.")

    async def answer(self, step: int, is_last: bool) -> list[Answered]:
        """Has the servers answer what is due. The ranks may be saving meanwhile.

        A resumed run calls it for its checkpoint's step, in case that was cut short.
        """
        every, answered = self._inputs.config.eval.every, []
        is_due = is_last or step == 0 or (every and step % every == 0)
        for eval_set in self._inputs.eval_sets:
            # A run that has no `best/` yet, such as a branch, starts it with the weights that it has now.
            lacks_best = eval_set.name == HELD_OUT and not self._folder.best_answers.exists()
            # This score tells a later command about the documents, even if the run that trained on them is gone.
            lacks_first = eval_set.name == TRAINED_ON and not self._scored_steps(eval_set)
            is_done = (step, eval_set.name) in self._done
            if lacks_best or lacks_first or (is_due and not is_done):
                start = time.monotonic()
                answers = await self._answer(eval_set, step)
                answered.append(Answered(eval_set.name, step, answers, time.monotonic() - start))
        return answered

    async def record(self, answered: Sequence[Answered]) -> None:
        """Records the scores, and has the ranks export the weights if they are the best."""
        for own in answered:
            if own.name == HELD_OUT:  # Before the score is recorded, so that a resume retries.
                await self._keep_if_best(own.answers, own.step)
            if (own.step, own.name) not in self._done:
                self._record(own.name, own.answers, own.step, own.seconds)

    def decline(self, step: int) -> str | None:
        """Says why the run should stop, if this step's score shows it. A warm-up's scores do not count."""
        if self._inputs.config.eval.stop_on_decline and (step, HELD_OUT) in self._done:
            return self._held_out.decline(after_step=self._inputs.resolved.phases.warmup_steps)
        return None

    async def _answer(self, eval_set: EvalSet, step: int) -> list[Answer]:
        config, policy = self._inputs.config, self._policies.main
        if self._policies.published_step != step:  # as in a staged warm-up, whose own steps need no servers
            await self._policies.publish(step)
        file = self._folder.answers_file(step, eval_set.name)
        assert policy.inputs.prompts
        protocol = usual_protocol(config.eval, config.prompts.thinking, policy.inputs.prompts.chat)
        protocol |= own_serving(config.model, config.rollout)
        # A step's answers are taken back with the step, so its number and the starting model stand for the weights.
        weights = f"{self._inputs.fingerprints[policy.inputs.model.path_key]} after step {step}"
        key = answers_key(eval_set, weights, protocol)
        if key_differences(file, key):
            file.unlink()
        write_key(file, key)

        tokenizer = policy.inputs.prompts.tokenizer
        evaluator = Evaluator(config.rollout.max_requests, tokenizer, policy.servers, self._stop)
        try:
            await answer_all(self._policies, evaluator, eval_set, file)
        except RankError:
            raise
        except RunError as error:  # The actor had no part in it, so the run can still save.
            raise ServerError(str(error)) from None
        return await run_with_checks(judge_programs(file, eval_set.questions), self._stop.check)

    async def _keep_if_best(self, answers: list[Answer], step: int) -> None:
        if step == 0 or self._held_out.is_best(answers):
            if self._policies.takes_turns:  # The export takes the GPUs from the servers.
                await self._policies.until_played()
            await in_thread(self._checkpoints.export_best, step, self._folder.answers_file(step, HELD_OUT))
            if self._policies.takes_turns:
                await self._policies.publish(step)

    def _record(self, name: str, answers: list[Answer], step: int, seconds: float) -> None:
        summary, change = summarise(answers), ""
        if name != TRAINED_ON and (start := self._held_out.start(answers, step, name)):
            since, first = start
            summary["change"], summary["change_since"] = difference(first, answers), since
            summary["both_answered"] = both_answered(first, answers)
            change = f" | {CHANGE.format(**summary['change'])} since step {since}"
            change += f" | where both answered: {both_answered_in_words(summary['both_answered'])}"
        if "self_correction" in summary:
            change += f" | its own review {self_correction_in_words(summary['self_correction'])}"
        self._recorder.record_evaluation({"step": step, "name": name, **summary, "seconds": seconds})
        self._done.add((step, name))
        say(f"after step {step} | {name} {in_words(summary)} of {summary['questions']:,} questions{change}")
