"""A command's opened models and corpus. Training, playing, evaluating and serving all open them here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.imports import keep_transformers_to_tokenizers
from megatron_alive.base.plugins import check_signature
from megatron_alive.base.seeds import permuted_index
from megatron_alive.base.terminal import warn
from megatron_alive.base.watchdog import WATCHDOG
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.config.benchmarks import LIVECODEBENCH, chosen_benchmarks, names_heldout
from megatron_alive.config.recipes import with_base_prompts
from megatron_alive.config.rules import endpoint_problems
from megatron_alive.config.schema import Config, PromptsConfig
from megatron_alive.config.variants import Resolved, RunModel, resolve
from megatron_alive.corpus.source import open_sources
from megatron_alive.corpus.stream import Corpus
from megatron_alive.driver.earlier_reading import holding_out_as_before
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.models.architecture import Architecture
from megatron_alive.records.folder import Budget, RunFolder
from megatron_alive.sandbox.verdicts import why_no_sandbox
from megatron_alive.selfplay.coding import Coding, coding_task
from megatron_alive.selfplay.lengths import context_problems
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer

RECORDS_TRIED = 50  # of each source, for their tests


@dataclass(frozen=True)
class ModelInputs:
    model: RunModel
    folder: Path
    architecture: Architecture
    # A replay has neither of these:
    context: int = 0  # the longest sequence that its servers must take
    prompts: Prompts | None = None
    lora_record: LoraRecord | None = None  # for its checkpoints, if it trains adapters
    kept_assets: Path | None = None  # the run's own copy of the config, the tokenizer and what exports carry

    @property
    def assets(self) -> Path:
        return self.kept_assets or self.folder

    def with_prompts(self, settings: PromptsConfig, document_tokens: int) -> "ModelInputs":
        """Loads the tokenizer, and checks that every role's longest sequence fits the model."""
        architecture = self.architecture
        prompts = Prompts(settings, Tokenizer(self.folder))
        longest = prompts.longest(document_tokens)
        problems = list(context_problems(settings, document_tokens, longest, architecture.context))
        if prompts.tokenizer.size > architecture.vocabulary:
            problems.append(
                f"{self.folder}: the tokenizer has {prompts.tokenizer.size} ids, but the model only "
                f"{architecture.vocabulary}."
            )
        if problems:
            raise UserError(*problems)
        # Twice as much, because an output can take more tokens in a later prompt than were sampled to write it.
        return replace(self, prompts=prompts, context=min(architecture.context, 2 * max(longest.values())))


@dataclass(frozen=True)
class Inputs:
    config: Config
    resolved: Resolved
    folder: RunFolder
    models: Sequence[ModelInputs]  # the policy first
    corpus: Corpus | None = None
    eval_sets: Sequence[EvalSet] = ()
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each model, the corpus and each benchmark

    @property
    def policy(self) -> ModelInputs:
        return self.models[0]

    @property
    def budget(self) -> Budget:
        return Budget(self.config.run.steps, self.config.run.tokens)


def do_without_torch(config: Config) -> None:
    """Keeps torch out of a process that only drives this run, unless a user's function may want to load a model."""
    if not resolve(config).functions:
        keep_transformers_to_tokenizers()


def prompts_follow_model(config: Config) -> bool:
    """Tells whether a base model would get other prompts than a chat model."""
    return config.prompts.style != "chat" and with_base_prompts(config).prompts != config.prompts


def suited_to_model(config: Config, folder: Path) -> Config:
    """Gives a base model prompts with examples, where the config leaves a role's prompt to the default."""
    if prompts_follow_model(config) and not Tokenizer(folder).is_for_chat:
        return with_base_prompts(config)
    return config


def load_functions(functions: Iterable[tuple[str, Sequence[str]]], seconds: float) -> list[str]:
    """Loads the user's functions, limits each call of them to so many seconds, and returns what is wrong with them."""
    WATCHDOG.seconds = seconds
    problems: list[str] = []
    for name, arguments in functions:
        with collecting(problems):
            check_signature(name, arguments)
    return problems


def selfplay_problems(config: Config, resolved: Resolved) -> list[str]:
    """Checks all that self-play needs but the models: the endpoints' settings, the corpus's columns, the functions."""
    problems = list(endpoint_problems(resolved.endpoints()))
    constructor = config.selfplay.constructor
    if config.selfplay.runs_tests and constructor != "questions" and ":" not in constructor:
        problems.append(
            f"Tests judge a record's own question, but selfplay.constructor is {constructor!r}. Add the recipe `grpo`, "
            "or set selfplay.constructor=questions."
        )
    with collecting(problems):
        for source in open_sources(config.data) if config.reads_corpus else []:
            source.check_columns()
    return problems + load_functions(resolved.functions, config.run.function_seconds)


def sandbox_problems(config: Config, is_evaluation: bool = False) -> list[str]:
    """Says why this machine cannot run the generated programs of a run, or of `alive eval`, if that has any."""
    tests_solutions = config.selfplay.runs_tests and (names_heldout(config.eval) or not is_evaluation)
    scores_programs = LIVECODEBENCH in chosen_benchmarks(config.eval)
    if is_evaluation and config.eval.generate_only:
        scores_programs = False
    if (config.run.replay and not is_evaluation) or not (tests_solutions or scores_programs) or not why_no_sandbox():
        return []
    advice = "Generated code runs only in the sandbox, and docs/guides/code.md says what that needs."
    if not tests_solutions:
        advice += " `alive eval` with eval.generate_only=true saves the programs, for `alive judge` on another machine."
    return [f"{why_no_sandbox()}\n{advice}"]


def _check_tests(corpus: Corpus, mask: str) -> None:
    """Tries some records of each source, which also makes any copy of its records before the run needs it."""
    has_tests = False
    for index in corpus.indexes:
        size = index.summary.pieces
        numbers = (permuted_index(draw, size, "tests") for draw in range(min(size, RECORDS_TRIED)))
        tasks = [coding_task(index[number], mask) for number in numbers]
        is_tested = any(isinstance(task, Coding) for task in tasks)
        if not is_tested and (all(tasks) or not index.summary.questions):
            warn(f"{index.source.name} seems to have neither tests that can be run nor answers, so it gives no task.")
        has_tests |= is_tested
    if not has_tests:
        raise UserError("The solver is judged by tests, but the corpus has none in a form of docs/guides/code.md.")


def open_corpus(config: Config, tokenizer: Tokenizer, run: RunFolder | None = None) -> Corpus:
    """Returns the corpus, with its held-out documents set aside. A `run` that goes on keeps those that it had."""
    token_starts = tokenizer.token_starts if config.selfplay.cuts_documents else None
    runs_tests = config.selfplay.runs_tests and not config.selfplay.cuts_documents
    holding_out = partial(Corpus, config.data, token_starts, config.run.seed, runs_tests=runs_tests)
    corpus = holding_out(held_out=config.eval.heldout_documents, held_out_share=config.eval.heldout_share)
    if runs_tests:
        _check_tests(corpus, config.selfplay.mask)
    return holding_out_as_before(corpus, holding_out, config.eval, run) if run else corpus
