"""Checks everything that can be checked before a run starts any process, and opens its inputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.terminal import warn
from megatron_alive.checkpoint.fingerprint import model_fingerprint
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.config.keys import with_values
from megatron_alive.config.layout import architecture_problems
from megatron_alive.config.rules import prompt_problems
from megatron_alive.config.schema import Config, RunConfig
from megatron_alive.config.serving import uncorrected_problems
from megatron_alive.config.variants import Live, Replay, RunModel, resolve
from megatron_alive.corpus.stream import Corpus
from megatron_alive.driver.decontamination import keep_out_benchmarks
from megatron_alive.driver.inputs import (
    Inputs,
    ModelInputs,
    open_corpus,
    prompts_follow_model,
    selfplay_problems,
    suited_to_model,
)
from megatron_alive.driver.kept_models import kept_paths
from megatron_alive.evaluation.answer_keys import questions_fingerprint
from megatron_alive.evaluation.exposure import TRAINED_ON, exposure
from megatron_alive.evaluation.heldout import choose_masks, masks_eval_set
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.records.drawn import note_drawn
from megatron_alive.records.folder import RunFolder, step_name, warn_if_stale_export
from megatron_alive.records.parent import parent_to_branch_from
from megatron_alive.records.saved_config import BENCHMARK, as_it_began
from megatron_alive.selfplay.prompts import Prompts


def settled(config: Config, problems: list[str] | None = None) -> Config:
    """Returns the settings that a run will really have, given what is in its folder and what its model is.

    Faults go to `problems`. A caller that only sizes the run gives no list, and no shipped model is fetched for it.
    """
    only_sizes, problems = problems is None, [] if problems is None else problems
    config = settled_by_folder(config, problems)
    is_fetched = config.model.path and not (only_sizes and config.model.path in SHIPPED_MODELS)
    if is_fetched and not config.run.replay and prompts_follow_model(config):
        with collecting(problems):
            config = suited_to_model(config, locate_model(config.model.path, ASSETS))
    return config


def settled_by_folder(config: Config, problems: list[str]) -> Config:
    """Settles all but the prompts, and so needs neither the hub nor a tokenizer."""
    folder = RunFolder(config.run.dir)
    with collecting(problems):
        config = as_it_began(config, folder)
    resolved = resolve(config)
    with collecting(problems):
        config = with_values(config, kept_paths(config.run, resolved.models))
    if isinstance(resolved.batches, Replay):
        with collecting(problems):
            config = with_values(config, {"run.steps": _steps_to_replay(config.run)})
        return config
    if resolved.batches == Live() and resolved.phases.warmup_steps and folder.has_staged_warmup():
        config = with_values(config, {"teacher.stage": "train"})  # or its reviews would be bought again
    return config


def _steps_to_replay(run: RunConfig) -> int:
    """A replay takes every recorded step, unless `run.steps` is set."""
    recording = RunFolder(run.replay)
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
    return steps


def quick_checks(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    """Raises with every mistake that shows without fetching the weights or reading past the start of a corpus file."""
    problems = list(known_problems)
    config = settled(config, problems)
    resolved = resolve(config)
    problems += selfplay_problems(config, resolved)
    problems += uncorrected_problems(config)
    if config.objective.loss and not problems:
        from megatron_alive.objective.policy_losses import check_own_loss  # This imports torch.

        with collecting(problems):
            check_own_loss(config.objective.loss)
    if config.run.wandb and not find_spec("wandb"):
        problems.append("run.wandb is set, but Weights & Biases is not installed. Run: pip install wandb")

    # Faulty templates are among the known problems.
    has_prompts = not isinstance(resolved.batches, Replay) and not any(
        prompt_problems(config.prompts, config.selfplay.task)
    )
    server_tensor = config.rollout.tensor if config.generates else None
    models = []
    for model in resolved.models if config.model.path else []:
        with collecting(problems):
            opened = open_model(model, locate_model(model.path, ASSETS))
            problems += architecture_problems(
                config.parallel, config.lora.adapters, server_tensor, opened.architecture, config.rollout
            )
            models.append(opened.with_prompts(resolved.prompts, config.data.max_tokens) if has_prompts else opened)
    if problems:
        raise UserError(*dict.fromkeys(problems))
    return Inputs(config, resolved, RunFolder(config.run.dir), models)


def open_model(model: RunModel, folder: Path) -> ModelInputs:
    warn_if_stale_export(folder)
    return ModelInputs(model, folder, read_architecture(folder))


def preflight(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    """Makes the quick checks, and then reads the corpus and the benchmarks, and fetches the weights."""
    inputs = quick_checks(config, known_problems)
    if prompts := inputs.policy.prompts:
        inputs = _with_data(inputs, prompts)
    return _with_weights(inputs)


def _with_data(inputs: Inputs, prompts: Prompts) -> Inputs:
    """Reads the corpus and the evaluation sets, and makes room in the policy's context for their questions."""
    config, policy = inputs.config, inputs.policy
    corpus, eval_sets, fingerprints = None, [], {}
    if config.reads_corpus:
        corpus = open_corpus(config, prompts.tokenizer, inputs.folder)
        fingerprints["corpus"] = corpus.fingerprint
        corpus.on_draw = partial(note_drawn, inputs.folder)
        if corpus.held_out:
            masks = masks_eval_set(choose_masks(config, corpus), prompts, config.selfplay.matcher, config.eval)
            eval_sets.append(replace(masks, name=TRAINED_ON) if _was_trained_on_masks(inputs, corpus) else masks)
    benchmarks = [open_benchmark(name, config.eval) for name in inputs.resolved.benchmarks]
    for benchmark in benchmarks:
        eval_sets.append(benchmark.eval_set(prompts))
        fingerprints[BENCHMARK + benchmark.name] = questions_fingerprint(eval_sets[-1])
    if corpus:
        keep_out_benchmarks(config, corpus, benchmarks)

    context = max([policy.context, *(eval_set.context for eval_set in eval_sets)])
    models = [replace(policy, context=min(context, policy.architecture.context)), *inputs.models[1:]]
    return replace(inputs, models=models, corpus=corpus, eval_sets=eval_sets, fingerprints=fingerprints)


def _was_trained_on_masks(inputs: Inputs, corpus: Corpus) -> bool:
    """Tells whether the weights that the run goes on from were not kept from the held-out documents, and warns."""
    config, own, weights = inputs.config, inputs.folder, inputs.policy.folder
    if parent := parent_to_branch_from(config.run):
        weights = parent.checkpoint
    elif own.saved_step():
        weights = own.checkpoints / step_name(own.saved_step())
    found = exposure(weights, corpus, config.data, config.eval)
    if found.held_out is False:
        warn(
            f"{found.sentence} The masks are scored as {TRAINED_ON}, which neither keeps the best weights nor "
            "stops the run. For a held-out score, keep the corpus and eval.heldout_documents of that run."
        )
    if found.held_out is None and weights != inputs.policy.folder:
        warn(f"{weights}: {found.sentence}")
    return found.held_out is False


def _with_weights(inputs: Inputs) -> Inputs:
    config, models, fingerprints = inputs.config, [], {}
    for opened in inputs.models:
        model = opened.model
        folder = locate_model(model.path)
        architecture = read_architecture(folder)  # Whether the head is tied depends on the weights too.
        fingerprints[model.path_key] = fingerprint = model_fingerprint(folder, architecture)
        base = str(folder) if Path(model.path).expanduser().exists() else model.path
        adapters = config.lora.adapters
        lora_record = LoraRecord(adapters, config.model.dtype, base, fingerprint) if adapters else None
        models.append(replace(opened, folder=folder, architecture=architecture, lora_record=lora_record))
    return replace(inputs, models=models, fingerprints=fingerprints | inputs.fingerprints)
