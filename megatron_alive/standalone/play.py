"""`alive play`: one step's self-play on a few documents, with servers alone."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import RunError, UserError
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say
from megatron_alive.config.keys import with_values
from megatron_alive.config.schema import Config, EvalConfig, PromptsConfig
from megatron_alive.config.variants import ExternalModel, Resolved, RunModel, ServedModel, resolve
from megatron_alive.corpus.document import MAX_RECORD
from megatron_alive.driver.inputs import (
    Inputs,
    ModelInputs,
    open_corpus,
    sandbox_problems,
    selfplay_problems,
    suited_to_model,
)
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.sources import Progress
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Metrics
from megatron_alive.plan.measured import keep
from megatron_alive.records.failures import Sizes, failures
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.client import CompletionsClient
from megatron_alive.selfplay.episode import Episode
from megatron_alive.selfplay.transcript import episode_lines, prompt_lines
from megatron_alive.standalone.serving import NamedModel, open_named_model, serving

# Every release has written these for each task of an episode.
TASK_KEYS = {"author", "text", "invalid", "query", "target", "reward", "advantage", "solutions"}
# What turns a run into one round of documents after its warm-up.
ONE_ROUND: dict[str, Any] = {
    "selfplay.reviews": "all",  # A reviewer has earned no trust yet, and there would be hardly any review to read.
    "objective.filter_groups": False, "objective.turns": None, "teacher.warmup_steps": 0, "teacher.stage": "live",
    "eval.benchmarks": [], "rollout.servers": 1, "constructor.servers": 1,
}  # fmt: skip


@dataclass(frozen=True)
class Played:
    episodes: list[dict[str, Any]]  # as the lines of a run's episodes
    metrics: Metrics
    warnings: list[str]


class _Preview(SelfPlaySource):
    """Plays on any vLLM server, with whichever weights it has. Nothing that the roles write ends it."""

    client_kind = CompletionsClient

    def check_step(self, episodes: list[Episode], *_: object) -> None:
        self.episodes = episodes


def play(config: Config, documents: int, known_problems: Sequence[str] = ()) -> Played:
    """Plays the documents that a run would start with, as after any warm-up, and prints what happened.

    The lengths of the outputs are kept for later plans.
    """
    with _scratch_folder() as folder:
        inputs, measured = _open_inputs(config, documents, folder, known_problems)
        config, prompts = inputs.config, inputs.policy.prompts
        with Stop() as stop:
            preview = _Preview(inputs, stop)
            preview.check(after_step=0)
            if any(opened.model.servers for opened in inputs.models):
                say("Starting a server. To keep one up between calls, use `alive serve` and rollout.urls.")
            with serving(config, inputs.models, folder, stop) as policies:
                batch = preview.play_alone(policies, Progress())
    assert prompts
    if measured:
        # A plan opens no tokenizer, so it has a base model's prompts only if the settings or a stored run name them.
        for settings in (measured, suited_to_model(measured, inputs.policy.folder)):
            keep(settings, [batch.metrics], "alive play")
    episodes = preview.episodes
    say("\n".join([*prompt_lines(episodes, prompts, _prompted_roles(inputs.resolved)), *episode_lines(episodes)]))
    warnings = list(failures([batch.metrics], Sizes.of(config.selfplay, config.prompts)).values())
    return Played([episode.record() for episode in episodes], batch.metrics, warnings)


def check_episodes_path(file: Path) -> None:
    """Refuses a path at which the episodes would replace anything but those of an earlier `alive play`."""
    if not file.is_file():
        return
    run = RunFolder(file.resolve().parent.parent)
    if run.is_run() and file.resolve().parent == run.episodes:
        raise UserError(f"{file} holds a run's episodes, so it is not replaced. Name another file.")
    with file.open("rb") as content:
        if not all(map(_is_episode, iter(lambda: content.readline(MAX_RECORD), b""))):
            raise UserError(f"{file} exists and holds no episodes, so it is not replaced. Name another file.")


def _is_episode(line: bytes) -> bool:
    try:
        episode = json.loads(line)
        tasks = episode["tasks"]
        are_tasks = bool(tasks) and all(task.keys() >= TASK_KEYS for task in tasks)
        return episode.keys() == {"document", "tasks"} and are_tasks
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False


def _prompted_roles(resolved: Resolved) -> list[str]:
    roles = ["constructor"] if isinstance(resolved.constructor, ServedModel | ExternalModel) else []
    roles.append("solver")
    if resolved.phases.reviewer != "none":
        roles.append("reviewer")
    return [*roles, "fcp"] if "fcp" in resolved.phases.terms else roles


def _open_inputs(
    whole_run: Config, documents: int, folder: RunFolder, known_problems: Sequence[str]
) -> tuple[Inputs, Config | None]:
    """Returns the inputs of one round, and the settings of the runs whose lengths it shows."""
    if whole_run.run.replay:
        raise UserError("run.replay is set, so this run has no self-play. Clear it with `run.replay=`.")
    one_round = ONE_ROUND | {"selfplay.documents_per_step": documents}
    if not whole_run.selfplay.cuts_documents:  # A fixed question then counts as a document.
        one_round["selfplay.tasks_per_document"] = 1
    config = with_values(whole_run, one_round)
    resolved = resolve(config)
    unscored = config.model_copy(update={"eval": EvalConfig()})
    if problems := [*known_problems, *selfplay_problems(config, resolved), *sandbox_problems(unscored)]:
        raise UserError(*problems)  # Among them may be an address that holds a secret, so no server is asked.

    located = [open_named_model(model, config.rollout) for model in resolved.models]
    measured = _as_played(whole_run, resolved.models, located)
    whole_run = suited_to_model(whole_run, located[0].folder)
    config = with_values(whole_run, one_round)
    resolved = replace(resolve(config), prompts=resolve(whole_run).prompts)  # as any warm-up has taught them
    models = []
    for model, named in zip(resolved.models, located, strict=True):
        say(f"Playing with {named.name}.")
        models.append(_untrained(model, named, resolved.prompts, config.data.max_tokens))
    corpus = open_corpus(config, located[0].tokenizer) if config.reads_corpus else None
    return Inputs(config, resolved, folder, models, corpus), measured


def _as_played(config: Config, models: Sequence[RunModel], located: Sequence[NamedModel]) -> Config | None:
    """Returns the settings with the models that running servers really hold, or None if a run has trained one."""
    for model, named in zip(models, located, strict=True):
        if not named.served:
            continue
        if named.served.published:
            return None
        # The model's path may only lend its tokenizer.
        if not model.path or os.path.realpath(named.served.path) != os.path.realpath(named.folder):
            config = with_values(config, {f"{model.path_key}.path": named.served.path})
    return config


def _untrained(model: RunModel, named: NamedModel, prompts: PromptsConfig, document_tokens: int) -> ModelInputs:
    architecture = read_architecture(named.folder)
    if named.context:  # A running server may allow less than its model does.
        architecture = replace(architecture, context=min(named.context, architecture.context))
    opened = ModelInputs(replace(model, terms=frozenset(), ranks=0), named.folder, architecture)
    try:
        return opened.with_prompts(prompts, document_tokens)
    except UserError as error:
        advice = [f"The server's context is {named.context:,}; `alive serve` sets it by its own recipe."]
        raise UserError(*error.problems, *(advice if named.context else [])) from None


@contextmanager
def _scratch_folder() -> Iterator[RunFolder]:
    """It is kept only if a server fails, since the error names its log."""
    path = Path(tempfile.mkdtemp(prefix="alive-play-"))
    has_failed = False
    try:
        yield RunFolder(path)
    except RunError:
        has_failed = True
        raise
    finally:
        if not has_failed:
            shutil.rmtree(path, ignore_errors=True)
