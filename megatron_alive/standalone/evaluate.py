"""`alive eval`: scores a model, or a base and a trained one, outside a run."""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.json_files import read_lines
from megatron_alive.base.stop import Stop
from megatron_alive.base.tasks import run_with_checks
from megatron_alive.base.terminal import say, warn
from megatron_alive.config.benchmarks import (
    HELD_OUT,
    LIVECODEBENCH,
    benchmark_problems,
    chosen_benchmarks,
    custom_settings,
    names_heldout,
    samples_for,
)
from megatron_alive.config.keys import FUNCTIONS, with_values
from megatron_alive.config.rules import is_server_address
from megatron_alive.config.schema import JUDGE, Config, EvalConfig, LiveCodeBenchConfig, PromptsConfig, RolloutConfig
from megatron_alive.config.variants import RunModel, served_model
from megatron_alive.driver.inputs import ModelInputs, load_functions, open_corpus, sandbox_problems, suited_to_model
from megatron_alive.driver.periodic_eval import answer_all
from megatron_alive.evaluation.answer_keys import own_serving, usual_protocol
from megatron_alive.evaluation.eval_set import EvalSet, Question
from megatron_alive.evaluation.evaluator import Evaluator
from megatron_alive.evaluation.exposure import NO_RUN, Exposure, exposure, not_kept_out
from megatron_alive.evaluation.folder import (
    BASE,
    MODEL,
    Evaluation,
    answers_file,
    check_folder,
    claim_answers,
    stored_samples,
)
from megatron_alive.evaluation.heldout import FixedTask, choose_masks, masks_eval_set
from megatron_alive.evaluation.livecodebench import read_problems
from megatron_alive.evaluation.opening import open_benchmark
from megatron_alive.evaluation.programs import judge_programs, unjudged
from megatron_alive.evaluation.results import results, table
from megatron_alive.models.architecture import read_architecture
from megatron_alive.records.folder import RunFolder, locked
from megatron_alive.sandbox.verdicts import why_no_sandbox
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.standalone.serving import NamedModel, open_named_model, open_tokenizer, serving, serving_of
from megatron_alive.text.tokenizer import Tokenizer

# The settings that may name a function of the user's for the held-out masks.
MASK_FUNCTIONS = "selfplay.matcher", "eval.masks_by"
PROGRAMS = f"{LIVECODEBENCH}.jsonl"


@dataclass(frozen=True)
class EvalInputs:
    """Holds what the checks before an evaluation have opened. Each mapping is by role: base, model."""

    models: dict[str, NamedModel]
    eval_sets: dict[str, list[EvalSet]]
    exposures: dict[str, Exposure]  # empty unless held-out masks are scored
    is_chat: bool


def open_inputs(config: Config, known_problems: Sequence[str] = ()) -> EvalInputs:
    """Fetches and checks the models, the questions and the judges."""
    problems, has_masks = list(known_problems), names_heldout(config.eval)
    if not all(map(is_server_address, config.rollout.urls)):  # It may hold a secret, so nothing is sent to it.
        raise UserError(*problems)
    functions = [(attrgetter(key)(config), FUNCTIONS[key].arguments) for key in MASK_FUNCTIONS if has_masks]
    problems += load_functions([own for own in functions if ":" in own[0]], config.run.function_seconds)
    models, benchmarks = {}, []
    for role, model in _models_by_role(config.model.path, config.eval.base, config.rollout).items():
        with collecting(problems):
            models[role] = open_named_model(model, config.rollout)
    with collecting(problems):
        if models and has_masks:
            config = suited_to_model(config, next(iter(models.values())).folder)
        prompts = _open_prompts(config.prompts, {role: model.tokenizer for role, model in models.items()})
    if not any(benchmark_problems(config.eval)):  # They are among the known problems.
        for name in chosen_benchmarks(config.eval):
            with collecting(problems):
                benchmarks.append(open_benchmark(name, config.eval))
    if problems:
        raise UserError(*problems)

    masks, exposures = _open_masks(config, models) if has_masks else ([], {})
    eval_sets = {}
    for role, named in models.items():
        own = [masks_eval_set(masks, prompts[role], config.selfplay.matcher, config.eval)] if masks else []
        eval_sets[role] = own + [benchmark.eval_set(prompts[role]) for benchmark in benchmarks]
        needed = max((eval_set.context for eval_set in eval_sets[role]), default=0)
        if 0 < named.context < needed:
            warn(f"The server's context is {named.context:,} tokens, but a question and answer may take {needed:,}.")
    return EvalInputs(models, eval_sets, exposures, prompts[MODEL].chat)


def _models_by_role(model: str, base: str, rollout: RolloutConfig) -> dict[str, RunModel]:
    """Returns the base first, if there is one. Running servers stand only for the model."""
    models = {BASE: served_model(base, rollout.model_copy(update={"urls": ()}))} if base else {}
    return models | {MODEL: served_model(model, rollout)}


def check_what_is_here(config: Config, known_problems: Sequence[str], shares_files: bool) -> None:
    """Checks an evaluation whose inputs need not be within reach. It fetches no weights and no dataset.

    `shares_files` says whether the job will see this machine's files.
    """
    if known_problems:
        raise UserError(*known_problems)
    problems: list[str] = []
    if shares_files:
        judges = [custom_settings(config.eval, name).judge for name in chosen_benchmarks(config.eval)]
        functions = [(judge, JUDGE.arguments) for judge in judges if ":" in judge]
        problems += load_functions(functions, config.run.function_seconds)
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
        _open_prompts(config.prompts, tokenizers)
    if problems:
        raise UserError(*dict.fromkeys(problems))


def evaluate(config: Config, known_problems: Sequence[str] = ()) -> None:
    """Writes the answers and results into `run.dir`. Run again, it asks only what is still unanswered."""
    out = Path(config.run.dir).expanduser().resolve()
    check_folder(out)
    config = with_values(config, {"eval.custom": _with_stored_samples(config.eval, out)})
    if problems := sandbox_problems(config, is_evaluation=True):
        raise UserError(*known_problems, *problems)
    inputs = open_inputs(config, known_problems)
    models, eval_sets = inputs.models, inputs.eval_sets
    asking = usual_protocol(config.eval, config.prompts.thinking, inputs.is_chat)
    own = own_serving(config.model, config.rollout)
    servings = {role: serving_of(model.served) if model.served else own for role, model in models.items()}
    protocol = asking | {"dtype": servings[MODEL]["dtype"]}
    if BASE in servings and servings[BASE]["dtype"] != protocol["dtype"]:
        protocol["base_dtype"] = servings[BASE]["dtype"]
    for role, key in ((MODEL, "quantization"), (BASE, "base_quantization")):
        if quantization := servings.get(role, {}).get("quantization"):
            protocol[key] = quantization
    with locked(out), Stop() as stop:
        for role, model in models.items():
            for eval_set in eval_sets[role]:
                claim_answers(out / role, eval_set, model.fingerprint, asking | servings[role])
        for eval_set in eval_sets[MODEL]:
            if eval_set.protocol:
                say(eval_set.describe())
        for role, served in _models_by_role(config.model.path, config.eval.base, config.rollout).items():
            _answer_the_rest(config, served, models[role], eval_sets[role], out / role, stop)
        evaluation = Evaluation(
            models={role: model.name for role, model in models.items()},
            protocol=protocol,
            protocols={eval_set.name: eval_set.protocol for eval_set in eval_sets[MODEL]},
            held_out={role: found.held_out for role, found in inputs.exposures.items()},
            data=chosen_benchmarks(config.eval).get(LIVECODEBENCH, ""),
        )
        if any(unjudged(read_lines(out / role / PROGRAMS)) for role in models if LIVECODEBENCH in evaluation.protocols):
            evaluation.leave_unjudged(out)
            if config.eval.generate_only:
                say(f"The programs are saved, and have not been run. To score them: alive judge {out}")
                return
            _judge(evaluation, out, next(own.questions for own in eval_sets[MODEL] if own.name == LIVECODEBENCH), stop)
        _conclude(evaluation, out, _notes(inputs, list(chosen_benchmarks(config.eval))))


def _notes(inputs: EvalInputs, benchmarks: list[str]) -> list[str]:
    """Says whether each model's training was kept from what is scored."""
    lines = [f"{HELD_OUT}, {role}: {found.sentence}" for role, found in inputs.exposures.items()]
    for role, model in inputs.models.items():
        if names := ", ".join(not_kept_out(model.folder, [] if model.served else benchmarks)):
            lines.append(f"The {role}'s run did not keep the questions of {names} out: see eval.scored_later.")
    return lines


def judge(folder: Path, data: str = "") -> None:
    """Runs the programs that an evaluation has saved, and writes its results. It needs no model."""
    out = folder.expanduser().resolve()
    evaluation = Evaluation.left_unjudged(out)
    if cause := why_no_sandbox():
        raise UserError(f"{cause}\ndocs/guides/code.md says what the sandbox needs.")
    protocol = evaluation.protocols[LIVECODEBENCH]
    settings = LiveCodeBenchConfig(
        **{key: protocol[key] for key in LiveCodeBenchConfig.model_fields if key in protocol}
    )
    questions = read_problems(data or evaluation.data, settings)
    with locked(out), Stop() as stop:
        for role, name in product(evaluation.models, evaluation.protocols):
            if not (out / role / f"{name}.jsonl").is_file():
                raise UserError(f"{out} has no {role}/{name}.jsonl. Copy the evaluation's whole folder.")
        _judge(evaluation, out, questions, stop)
        _conclude(evaluation, out)


def _judge(evaluation: Evaluation, out: Path, questions: list[Question], stop: Stop) -> None:
    for role in evaluation.models:
        asyncio.run(run_with_checks(judge_programs(out / role / PROGRAMS, questions), stop.check))


def _conclude(evaluation: Evaluation, out: Path, notes: Sequence[str] = ()) -> None:
    """Writes and prints the results."""
    names = evaluation.protocols
    summary = results({role: {n: read_lines(out / role / f"{n}.jsonl") for n in names} for role in evaluation.models})
    for role, held_out in evaluation.held_out.items():
        summary[HELD_OUT][role]["held_out"] = held_out
    evaluation.write_results(out, summary)
    lines = [f"{role}: {name}" for role, name in evaluation.models.items()]
    for key, value in evaluation.protocol.items():
        if value is not None and any(key not in own for own in evaluation.protocols.values()):
            lines.append(f"{key}: {value}")
    say("\n".join([*lines, "", table(summary), "", *notes, f"Intervals are of 95%. Every answer is in {out}."]))


def _with_stored_samples(settings: EvalConfig, out: Path) -> dict[str, Any]:
    """Unless the settings give a number, a benchmark that the folder has answers to keeps its number of samples."""
    customs = {word: custom.model_dump(exclude_unset=True) for word, custom in settings.custom.items()}
    for name in chosen_benchmarks(settings):
        custom, stored = custom_settings(settings, name), stored_samples(out, name)
        if stored and not (settings.samples or custom.samples) and stored != samples_for(settings, name):
            customs[name] = custom.model_dump(exclude_unset=True) | {"samples": stored}
    return customs


def _open_prompts(settings: PromptsConfig, tokenizers: dict[str, Tokenizer]) -> dict[str, Prompts]:
    """Returns each role's prompts, given its model's tokenizer.

    Under `prompts.style=auto`, the first model settles the style for both.
    """
    opened = {}
    for role, tokenizer in tokenizers.items():
        opened[role] = prompts = Prompts(settings, tokenizer)
        settings = settings.model_copy(update={"style": "chat" if prompts.chat else "plain"})
    return opened


def _open_masks(config: Config, models: dict[str, NamedModel]) -> tuple[list[FixedTask], dict[str, Exposure]]:
    """Returns the held-out masks, and whether each model was kept from their documents.

    Chunks depend on the tokenizer, so the model's cuts them for its base too.
    """
    try:
        corpus = open_corpus(config, models[MODEL].tokenizer)
    except UserError as error:
        advice = f"{HELD_OUT} reads the run's corpus, from this working directory, or else --data {HELD_OUT}=FILE."
        raise UserError(*error.problems, advice) from None
    exposures = {}
    for role, model in models.items():
        exposures[role] = NO_RUN if model.served else exposure(model.folder, corpus, config.data, config.eval)
        if exposures[role].held_out is False:
            warn(exposures[role].sentence)
    return choose_masks(config, corpus), exposures


def _answer_the_rest(
    config: Config, model: RunModel, named: NamedModel, eval_sets: list[EvalSet], folder: Path, stop: Stop
) -> None:
    """Completes one model's files of answers. It starts servers only if some are missing."""
    unfinished = [
        eval_set
        for eval_set in eval_sets
        if len(read_lines(answers_file(folder, eval_set))) < len(eval_set.questions) * eval_set.samples
    ]
    if not unfinished:
        return
    say(f"Scoring {named.name} on {', '.join(eval_set.name for eval_set in unfinished)}.")
    architecture = read_architecture(named.folder)
    context = min(architecture.context, max(eval_set.context for eval_set in unfinished))
    with serving(
        config, [ModelInputs(model, named.folder, architecture, context)], RunFolder(folder), stop
    ) as policies:
        policies.main.servers.hold(reader="alive eval")  # or a run could replace the weights halfway
        evaluator = Evaluator(config.rollout.max_requests, named.tokenizer, policies.main.servers, stop)
        for eval_set in unfinished:
            asyncio.run(answer_all(policies, evaluator, eval_set, answers_file(folder, eval_set)))
