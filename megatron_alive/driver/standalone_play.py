"""`alive play`: one step's self-play on a few documents, with servers alone."""

import asyncio
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import RunError, UserError, collecting
from megatron_alive.base.plugins import check_signature
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import say
from megatron_alive.base.watchdog import WATCHDOG
from megatron_alive.config.phases import main_terms, played_prompts, warmup_steps
from megatron_alive.config.run_models import RunModel, run_models
from megatron_alive.config.schema import Config
from megatron_alive.corpus.document import MAX_RECORD
from megatron_alive.corpus.source import open_sources
from megatron_alive.corpus.stream import open_corpus
from megatron_alive.driver.eval_model import EvalModel, open_local_model, open_served_model
from megatron_alive.driver.inputs import Inputs, ModelInputs, suited_to_model, with_prompts
from megatron_alive.driver.modes import SelfPlayMode
from megatron_alive.driver.policies import Policies
from megatron_alive.driver.probing import probe_endpoint
from megatron_alive.driver.processes import running_policies
from megatron_alive.driver.selfplay_source import SelfPlaySource
from megatron_alive.driver.servable import loadable_by_vllm
from megatron_alive.driver.sources import Progress
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import Metrics
from megatron_alive.process.machine import visible_gpus
from megatron_alive.process.placement import serving_placement
from megatron_alive.records.failures import Sizes, failures
from megatron_alive.records.folder import RunFolder
from megatron_alive.rollout.client import CompletionsClient
from megatron_alive.selfplay.episode import Episode
from megatron_alive.selfplay.transcript import episode_lines, prompt_lines

# Every release has written these for each task of an episode.
TASK_KEYS = {"author", "text", "invalid", "query", "target", "reward", "advantage", "solutions"}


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
    """Plays the documents that a run would start with, as after any warm-up, and prints what happened."""
    WATCHDOG.seconds = config.run.function_seconds
    inputs = _open_inputs(config, documents, known_problems)
    config, prompts = inputs.config, inputs.policy.prompts
    assert prompts
    with Stop() as stop, _scratch_folder() as folder:
        for name, endpoint in SelfPlayMode(config).endpoints(after_step=0).items():
            probe_endpoint(name, endpoint, stop)
        with _serving(inputs, folder, stop) as policies:
            preview = _Preview(inputs, policies, folder, stop)
            asyncio.run(policies.publish(0))
            batch = preview.play_alone(Progress())
    episodes = preview.episodes
    say("\n".join([*prompt_lines(episodes, prompts, _prompted_roles(config)), *episode_lines(episodes)]))
    warnings = list(failures([batch.metrics], Sizes.of(config)).values())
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


def _for_one_round(config: Config, documents: int) -> Config:
    selfplay = config.selfplay
    tasks = selfplay.tasks_per_document if selfplay.cuts_documents else 1  # A fixed question then counts as a document.
    config = config.model_copy(update={"prompts": played_prompts(config)}) if warmup_steps(config) else config
    # With no earlier steps a reviewer has earned no trust, and there would be hardly any review to read.
    config = config.changed("selfplay", documents_per_step=documents, tasks_per_document=tasks, reviews="all")
    config = config.changed("objective", filter_groups=False, turns=None)
    config = config.changed("teacher", warmup_steps=0, stage="live")
    config = config.changed("eval", benchmarks=(), data={}, every=0)
    return config.changed("rollout", servers=1).changed("constructor", servers=1)


def _prompted_roles(config: Config) -> list[str]:
    roles = ["constructor"] if config.selfplay.constructor in ("policy", "frozen", "decoupled", "external") else []
    roles.append("solver")
    if config.selfplay.reviewer != "none":
        roles.append("reviewer")
    return [*roles, "fcp"] if "fcp" in main_terms(config) else roles


def _open_inputs(whole_run: Config, documents: int, known_problems: Sequence[str]) -> Inputs:
    config = _for_one_round(whole_run, documents)
    if config.run.replay:
        raise UserError("run.replay is set, so this run has no self-play. Clear it with `run.replay=`.")
    mode = SelfPlayMode(config)
    problems = [*known_problems, *mode.endpoint_problems()]
    for name, arguments in mode.plugins():
        with collecting(problems):
            check_signature(name, arguments)
    with collecting(problems):
        for source in open_sources(config.data) if config.reads_corpus else []:
            source.check_columns()
    if problems:  # Among them may be an address that holds a secret, so no server is asked.
        raise UserError(*problems)

    located = [_locate(model) for model in run_models(config)]
    config = _for_one_round(suited_to_model(whole_run, located[0].folder), documents)
    pairs = zip(run_models(config), located, strict=True)
    models = [_open_model(replace(model, terms=frozenset()), opened) for model, opened in pairs]
    if not config.reads_corpus:
        return Inputs(config, models)
    assert models[0].prompts
    token_starts = models[0].prompts.tokenizer.token_starts if config.selfplay.cuts_documents else None
    return Inputs(config, models, open_corpus(config, token_starts))


def _locate(model: RunModel) -> EvalModel:
    config = model.config
    if model.given_urls:
        opened = open_served_model(model.given_urls, tokenizer=config.model.path)
    elif config.model.path:
        opened = open_local_model(config.model.path, config.rollout.tensor)
    else:
        raise UserError("model.path is not set. Give a model or a recipe, or a running server in rollout.urls.")
    say(f"Playing with {opened.name}.")
    return opened


def _open_model(model: RunModel, opened: EvalModel) -> ModelInputs:
    architecture = read_architecture(opened.folder)
    if opened.context:  # A running server may allow less than its model does.
        architecture = replace(architecture, context=min(opened.context, architecture.context))
    try:
        return with_prompts(ModelInputs(model, opened.folder, architecture))
    except UserError as error:
        advice = [f"The server's context is {opened.context:,}; `alive serve` sets it by its own recipe."]
        raise UserError(*error.problems, *(advice if opened.context else [])) from None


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


@contextmanager
def _serving(inputs: Inputs, folder: RunFolder, stop: Stop) -> Iterator[Policies]:
    placement = serving_placement(inputs.config, visible_gpus(), [opened.model for opened in inputs.models])
    with ExitStack() as stack:
        models = []
        for opened in inputs.models:
            if opened.model.servers:
                say("Starting a server. To keep one up between calls, use `alive serve` and rollout.urls.")
                opened = replace(opened, folder=stack.enter_context(loadable_by_vllm(opened.folder, folder.path)))
            models.append(opened)
        yield stack.enter_context(running_policies(models, placement, folder, stop))
