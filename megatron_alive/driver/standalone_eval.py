"""`alive eval`: scores a model, or a base and a trained one, outside a run."""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.json_files import read_lines
from megatron_alive.base.plugins import check_signature
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say, warn
from megatron_alive.base.watchdog import WATCHDOG
from megatron_alive.config.benchmarks import (
    HELD_OUT,
    benchmark_problems,
    chosen_benchmarks,
    custom_settings,
    names_heldout,
    own_judges,
    samples_for,
)
from megatron_alive.config.rules import is_server_address
from megatron_alive.config.run_models import served_model
from megatron_alive.config.schema import Config
from megatron_alive.corpus.stream import open_corpus
from megatron_alive.driver.eval_model import EvalModel, open_local_model, open_served_model, open_tokenizer, serving_of
from megatron_alive.driver.inputs import ModelInputs, suited_to_model
from megatron_alive.driver.periodic_eval import answer_all
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.processes import running_policies
from megatron_alive.driver.servable import loadable_by_vllm
from megatron_alive.evaluation.answer_keys import own_serving, usual_protocol
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.evaluation.evaluator import Answer, Evaluator
from megatron_alive.evaluation.exposure import NO_RUN, Exposure, exposure, run_around
from megatron_alive.evaluation.folder import (
    BASE,
    MODEL,
    answers_file,
    check_folder,
    claim_answers,
    stored_samples,
    write_results,
)
from megatron_alive.evaluation.heldout import FixedTask, choose_masks, masks_eval_set
from megatron_alive.evaluation.judges import JUDGE_ARGUMENTS
from megatron_alive.evaluation.opening import OpenBenchmark, open_benchmark
from megatron_alive.evaluation.results import results, table
from megatron_alive.models.architecture import read_architecture
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import serving_placement
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.lock import locked
from megatron_alive.records.saved_config import has_legacy_order
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class EvalInputs:
    """Holds what the checks before an evaluation have opened. Each mapping is by role: base, model."""

    models: dict[str, EvalModel]
    eval_sets: dict[str, list[EvalSet]]
    exposures: dict[str, Exposure]  # empty unless held-out masks are scored
    is_chat: bool


def open_inputs(config: Config, known_problems: Sequence[str] = ()) -> EvalInputs:
    """Fetches and checks the models, the questions and the judges."""
    problems = list(known_problems)
    models, benchmarks = {}, []
    masks: list[FixedTask] = []
    exposures: dict[str, Exposure] = {}
    if not all(map(is_server_address, config.rollout.urls)):  # It may hold a secret, so nothing is sent to it.
        raise UserError(*problems)
    if config.eval.base:
        with collecting(problems):
            models[BASE] = open_local_model(config.eval.base, config.rollout.tensor)
    with collecting(problems):
        if config.rollout.urls:
            models[MODEL] = open_served_model(config.rollout.urls, tokenizer=config.model.path)
        else:
            models[MODEL] = open_local_model(config.model.path, config.rollout.tensor)
    with collecting(problems):
        if models and names_heldout(config.eval):
            config = suited_to_model(config, next(iter(models.values())).folder)
        prompts = _open_prompts(config, {role: model.tokenizer for role, model in models.items()})
    if not any(benchmark_problems(config.eval)):  # They are among the known problems.
        for name in chosen_benchmarks(config.eval):
            with collecting(problems):
                benchmarks.append(open_benchmark(name, config.eval))
    if names_heldout(config.eval) and not problems:
        masks, exposures = _open_masks(config, models)
    if problems:
        raise UserError(*problems)
    eval_sets = {role: _eval_sets(config, models[role], prompts[role], benchmarks, masks) for role in models}
    return EvalInputs(models, eval_sets, exposures, prompts[MODEL].chat)


def check_what_is_here(config: Config, known_problems: Sequence[str], shares_files: bool) -> None:
    """Checks an evaluation whose inputs need not be within reach. It fetches no weights and no dataset.

    `shares_files` says whether the job will see this machine's files.
    """
    if known_problems:
        raise UserError(*known_problems)
    problems: list[str] = []
    if shares_files:
        for judge in own_judges(config.eval):
            with collecting(problems):
                check_signature(judge, JUDGE_ARGUMENTS)
        for name, path in chosen_benchmarks(config.eval).items():
            if os.path.exists(path):  # noqa: PTH110 (Path's own takes an empty path for the working directory)
                with collecting(problems):
                    open_benchmark(name, config.eval)
    tokenizers = {}
    for role, name in ((BASE, config.eval.base), (MODEL, config.model.path)):
        with suppress(UserError):  # It may be out of reach here.
            if name:
                tokenizers[role] = open_tokenizer(name)
    with collecting(problems):
        _open_prompts(config, tokenizers)
    if problems:
        raise UserError(*dict.fromkeys(problems))


def evaluate(config: Config, known_problems: Sequence[str] = ()) -> None:
    """Writes the answers and results into `run.dir`. Run again, it asks only what is still unanswered."""
    out = Path(config.run.dir).expanduser().resolve()
    check_folder(out)
    WATCHDOG.seconds = config.run.function_seconds
    inputs = open_inputs(_with_stored_samples(config, out), known_problems)
    models, eval_sets = inputs.models, inputs.eval_sets
    asking = usual_protocol(config, inputs.is_chat)
    servings = {role: serving_of(model) if model.urls else own_serving(config) for role, model in models.items()}
    protocol = asking | {"dtype": servings[MODEL]["dtype"]}
    if BASE in servings and servings[BASE]["dtype"] != protocol["dtype"]:
        protocol["base_dtype"] = servings[BASE]["dtype"]
    with locked(out), Stop() as stop:
        for role, model in models.items():
            for eval_set in eval_sets[role]:
                claim_answers(out / role, eval_set, model.fingerprint, asking | servings[role])
        for eval_set in eval_sets[MODEL]:
            if eval_set.protocol:
                say(eval_set.describe())
        answers = {
            role: _answer_the_rest(config, model, eval_sets[role], out / role, stop) for role, model in models.items()
        }
        summary = results(answers)
        for role, found in inputs.exposures.items():
            summary[HELD_OUT][role]["held_out"] = found.held_out
        write_results(out, {role: model.name for role, model in models.items()}, protocol, summary, eval_sets[MODEL])
    _print_results(inputs, protocol, summary, out)


def _with_stored_samples(config: Config, out: Path) -> Config:
    """Unless the settings give a number, a benchmark that the folder has answers to keeps its number of samples."""
    customs = dict(config.eval.custom)
    for name in chosen_benchmarks(config.eval):
        custom, stored = custom_settings(config.eval, name), stored_samples(out, name)
        if stored and not (config.eval.samples or custom.samples) and stored != samples_for(config.eval, name):
            customs[name] = custom.model_copy(update={"samples": stored})
    return config.changed("eval", custom=customs)


def _print_results(inputs: EvalInputs, protocol: dict[str, Any], summary: dict[str, Any], out: Path) -> None:
    lines = [f"{role}: {model.name}" for role, model in inputs.models.items()]
    for key, value in protocol.items():
        applies = any(key not in eval_set.protocol for eval_set in inputs.eval_sets[MODEL])
        if value is not None and applies:
            lines.append(f"{key}: {value}")
    lines += ["", table(summary), ""]
    lines += [f"{HELD_OUT}, {role}: {found.sentence}" for role, found in inputs.exposures.items()]
    say("\n".join([*lines, f"Intervals are of 95%. Every answer is in {out}."]))


def _open_prompts(config: Config, tokenizers: dict[str, Tokenizer]) -> dict[str, Prompts]:
    """Returns each role's prompts, given its model's tokenizer.

    Under `prompts.style=auto`, the first model settles the style for both.
    """
    settings = config.prompts
    opened = {}
    for role, tokenizer in tokenizers.items():
        opened[role] = prompts = Prompts(settings, tokenizer)
        settings = settings.model_copy(update={"style": "chat" if prompts.chat else "plain"})
    return opened


def _open_masks(config: Config, models: dict[str, EvalModel]) -> tuple[list[FixedTask], dict[str, Exposure]]:
    """Returns the held-out masks, and whether each model was kept from their documents.

    Chunks depend on the tokenizer, so the model's cuts them for its base too.
    """
    for name, arguments in ((config.selfplay.matcher, JUDGE_ARGUMENTS), (config.eval.masks_by, ("document", "rng"))):
        if ":" in name:
            check_signature(name, arguments)
    token_starts = models[MODEL].tokenizer.token_starts if config.selfplay.cuts_documents else None
    run = run_around(models[MODEL].folder)
    legacy_order = bool(run and has_legacy_order(run))
    try:
        corpus = open_corpus(config, token_starts, legacy_order)
    except UserError as error:
        advice = f"{HELD_OUT} reads the run's corpus, from this working directory, or else --data {HELD_OUT}=FILE."
        raise UserError(*error.problems, advice) from None
    exposures = {}
    for role, model in models.items():
        exposures[role] = NO_RUN if model.urls else exposure(model.folder, config, corpus)
        if exposures[role].held_out is False:
            warn(exposures[role].sentence)
    return choose_masks(config, corpus), exposures


def _eval_sets(
    config: Config, model: EvalModel, prompts: Prompts, benchmarks: list[OpenBenchmark], masks: list[FixedTask]
) -> list[EvalSet]:
    eval_sets = [masks_eval_set(config, masks, prompts)] if masks else []
    eval_sets += [benchmark.eval_set(prompts) for benchmark in benchmarks]
    needed = max((eval_set.context for eval_set in eval_sets), default=0)
    if 0 < model.context < needed:
        warn(f"The server's context is {model.context:,} tokens, but a question and answer may take {needed:,}.")
    return eval_sets


def _answer_the_rest(
    config: Config, model: EvalModel, eval_sets: list[EvalSet], folder: Path, stop: Stop
) -> dict[str, list[Answer]]:
    """Returns all of one model's answers. It starts servers only if some are missing."""
    answers, unfinished = {}, []
    for eval_set in eval_sets:
        answers[eval_set.name] = read_lines(answers_file(folder, eval_set))
        if len(answers[eval_set.name]) < len(eval_set.questions) * eval_set.samples:
            unfinished.append(eval_set)
    if not unfinished:
        return answers

    say(f"Scoring {model.name} on {', '.join(eval_set.name for eval_set in unfinished)}.")
    with _serving(config, model, max(eval_set.context for eval_set in unfinished), folder, stop) as policies:
        evaluator = Evaluator(config.rollout.max_requests, model.tokenizer, policies.main.servers, stop)
        for eval_set in unfinished:
            file = answers_file(folder, eval_set)
            answers[eval_set.name] = asyncio.run(answer_all(policies, evaluator, eval_set, file))
    return answers


@contextmanager
def _serving(config: Config, model: EvalModel, context: int, out: Path, stop: Stop) -> Iterator[Policies]:
    """Starts servers for a model, unless it has some. Weights that vLLM cannot load are converted first."""
    config = config.changed("rollout", urls=model.urls)
    weights = model.folder
    with ExitStack() as stack:
        if not model.urls:
            weights = stack.enter_context(loadable_by_vllm(weights, out))
        architecture = read_architecture(weights)
        inputs = ModelInputs(served_model(config), weights, architecture, min(context, architecture.context))
        placement = serving_placement(config, visible_gpus())
        policies = stack.enter_context(running_policies([inputs], placement, RunFolder(out), stop))
        asyncio.run(policies.publish(0))
        policies.main.servers.hold(reader="alive eval")  # or a run could replace the weights halfway
        yield policies
