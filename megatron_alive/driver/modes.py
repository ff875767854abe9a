"""The two modes of a run: it plays its own episodes, or it replays the samples that another run recorded.

`choose_mode` picks one. The driver, the launcher and sweeps then ask it, and never ask which it is.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import warn
from megatron_alive.config.benchmarks import chosen_benchmarks, own_judges
from megatron_alive.config.phases import warmup_steps
from megatron_alive.config.rules import missing_endpoints, prompt_problems
from megatron_alive.config.schema import Config, EndpointConfig
from megatron_alive.corpus.source import Source, open_sources
from megatron_alive.corpus.stream import Corpus
from megatron_alive.driver.earlier_reading import open_runs_corpus
from megatron_alive.driver.inputs import Inputs, ModelInputs, with_prompts
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import BatchSource, RecordedSource
from megatron_alive.driver.staged_warmup import StagedWarmup
from megatron_alive.driver.warmup import WarmupThenSelfPlay
from megatron_alive.evaluation.answer_keys import questions_fingerprint
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.evaluation.exposure import TRAINED_ON, exposure
from megatron_alive.evaluation.heldout import heldout_eval_set
from megatron_alive.evaluation.judges import JUDGE_ARGUMENTS
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.records.drawn import note_drawn
from megatron_alive.records.folder import RunFolder, step_name
from megatron_alive.records.parent import parent_to_branch_from
from megatron_alive.records.saved_config import BENCHMARK, as_it_began, has_legacy_order


class SelfPlayMode:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.max_logprob_gap = config.rollout.max_logprob_gap

    def settled_config(self) -> Config:
        """Takes up a staged warm-up that is in the run's folder, so that its reviews are not bought again."""
        config = as_it_began(self._config, RunFolder(self._config.run.dir))
        if config.teacher.stage == "live" and warmup_steps(config) and RunFolder(config.run.dir).has_staged_warmup():
            return config.changed("teacher", stage="train")
        return config

    def corpus_sources(self) -> list[Source]:
        return open_sources(self._config.data, self._has_legacy_order()) if self._config.reads_corpus else []

    def _has_legacy_order(self) -> bool:
        """A branch draws its documents as its parent did."""
        parent = parent_to_branch_from(self._config.run)
        return has_legacy_order(parent.run if parent and parent.run else RunFolder(self._config.run.dir))

    def benchmarks(self) -> dict[str, str]:
        return chosen_benchmarks(self._config.eval)

    def plugins(self) -> list[tuple[str, Sequence[str]]]:
        """Returns the name of each of the user's functions, with the arguments that it will be given."""
        config, source = self._config, ("document", "rng")
        named = [
            (config.selfplay.constructor, source),
            (config.selfplay.matcher, ("answer", "target")),
            (config.selfplay.solver_reward, ("solution",)),
            (config.selfplay.constructor_reward, ("task",)),
            (config.eval.masks_by, source),
            *((judge, JUDGE_ARGUMENTS) for judge in own_judges(config.eval)),
        ]
        return [(name, arguments) for name, arguments in named if ":" in name]

    def endpoints(self, after_step: int) -> dict[str, EndpointConfig]:
        """Returns the endpoints that the steps after this one will call, by their sections' names."""
        config, endpoints = self._config, dict[str, EndpointConfig]()
        warms_up = config.teacher.stage == "live" and after_step < warmup_steps(config)
        if warms_up or (config.selfplay.reviewer == "teacher" and config.teacher.stage != "generate"):
            endpoints["teacher"] = config.teacher
        if config.selfplay.constructor == "external":
            endpoints["constructor"] = config.constructor
        return endpoints

    def endpoint_problems(self) -> list[str]:
        return list(missing_endpoints(self._config))

    def open_model(self, model: ModelInputs) -> ModelInputs:
        if any(prompt_problems(self._config.prompts, self._config.selfplay.task)):  # They have been reported already.
            return model
        return with_prompts(model)

    def open_data(self, inputs: Inputs) -> Inputs:
        """Reads the corpus and the evaluation sets, and makes room in the policy's context for their questions."""
        config, policy, prompts = self._config, inputs.policy, inputs.policy.prompts
        assert prompts
        corpus, eval_sets, fingerprints = None, [], {}
        if config.reads_corpus:
            token_starts = prompts.tokenizer.token_starts if config.selfplay.cuts_documents else None
            corpus = open_runs_corpus(config, token_starts, self._has_legacy_order())
            fingerprints["corpus"] = corpus.fingerprint
            corpus.on_draw = partial(note_drawn, RunFolder(config.run.dir))
            if corpus.held_out:
                eval_sets.append(self._named_truly(heldout_eval_set(config, corpus, prompts), corpus, policy.folder))
        for name in self.benchmarks():
            eval_sets.append(open_benchmark(name, config.eval).eval_set(prompts))
            fingerprints[BENCHMARK + name] = questions_fingerprint(eval_sets[-1])

        context = max([policy.context, *(eval_set.context for eval_set in eval_sets)])
        policy = replace(policy, context=min(context, policy.architecture.context))
        return Inputs(config, [policy, *inputs.models[1:]], corpus, eval_sets, fingerprints)

    def _named_truly(self, masks: EvalSet, corpus: Corpus, model: Path) -> EvalSet:
        """Gives the masks another name if the weights that the run goes on from were not kept from their documents."""
        own, parent = RunFolder(self._config.run.dir), parent_to_branch_from(self._config.run)
        weights = model
        if parent:
            weights = parent.checkpoint
        elif own.saved_step():
            weights = own.checkpoints / step_name(own.saved_step())
        found = exposure(weights, self._config, corpus)
        if found.held_out is False:
            warn(
                f"{found.sentence} The masks are scored as {TRAINED_ON}, which neither keeps the best weights nor "
                "stops the run. For a held-out score, keep the corpus and eval.heldout_documents of that run."
            )
            return replace(masks, name=TRAINED_ON)
        if found.held_out is None and weights != model:
            warn(f"{weights}: {found.sentence}")
        return masks

    def open_source(self, inputs: Inputs, policies: Policies, folder: RunFolder, stop: Stop) -> BatchSource:
        selfplay = SelfPlaySource(inputs, policies, folder, stop)
        if self._config.teacher.stage != "train":
            return selfplay
        assert inputs.policy.prompts
        return WarmupThenSelfPlay(StagedWarmup(self._config, folder), inputs.policy.prompts, selfplay)


class ReplayMode:
    max_logprob_gap = math.inf  # The recorded log-probabilities may be any model's.

    def __init__(self, config: Config) -> None:
        self._config = config
        self._recording = RunFolder(config.run.replay)

    def settled_config(self) -> Config:
        """Takes every recorded step, unless `run.steps` is set. A replay has no stages."""
        run, recording = self._config.run, self._recording
        if recording.path == RunFolder(run.dir).path:
            raise UserError(f"run.replay and run.dir are both {run.dir!r}. A replay needs a folder of its own.")
        recorded = 0
        while recording.samples_file(recorded + 1).is_file():
            recorded += 1
        missing = recording.samples_file(recorded + 1)
        if not recorded:
            raise UserError(f"run.replay: there is no {missing}. Record a run with run.record_samples=true.")
        steps = run.steps if "steps" in run.model_fields_set else recorded
        if steps > recorded:
            raise UserError(f"run.steps is {steps}, but {missing} is missing. Use at most {recorded}.")
        config = as_it_began(self._config, RunFolder(run.dir))
        return config.changed("run", steps=steps).changed("teacher", stage="live")

    def corpus_sources(self) -> list[Source]:
        return []

    def benchmarks(self) -> dict[str, str]:
        return {}

    def plugins(self) -> list[tuple[str, Sequence[str]]]:
        return []

    def endpoints(self, after_step: int) -> dict[str, EndpointConfig]:
        return {}

    def endpoint_problems(self) -> list[str]:
        return []

    def open_model(self, model: ModelInputs) -> ModelInputs:
        return model

    def open_data(self, inputs: Inputs) -> Inputs:
        return inputs

    def open_source(self, inputs: Inputs, policies: Policies, folder: RunFolder, stop: Stop) -> BatchSource:
        return RecordedSource(self._recording, inputs.models)


Mode = SelfPlayMode | ReplayMode


def choose_mode(config: Config) -> Mode:
    return ReplayMode(config) if config.run.replay else SelfPlayMode(config)
