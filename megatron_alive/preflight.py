"""Checks everything that can be checked before a process starts, and opens a run's inputs."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from megatron_alive.checkpoint.architecture import Architecture, read_architecture
from megatron_alive.checkpoint.hf_index import index_hf
from megatron_alive.checkpoint.locate import ASSETS, locate_model
from megatron_alive.checkpoint.manifest import is_megatron, read_manifest
from megatron_alive.config.layout import layout_problems, server_layout_problems
from megatron_alive.config.rules import prompt_problems
from megatron_alive.config.schema import Config
from megatron_alive.corpus.jsonl import JsonLines
from megatron_alive.corpus.stream import Corpus
from megatron_alive.errors import UserError
from megatron_alive.report.samples import recorded_steps
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.selfplay.tokenizer import Tokenizer


@dataclass(frozen=True)
class Inputs:
    folder: Path
    model: Architecture
    steps: int
    fingerprints: dict[str, str]
    # For a live run:
    context: int = 0
    prompts: Prompts | None = None
    corpus: Corpus | None = None


@contextmanager
def collecting(problems: list[str]) -> Iterator[None]:
    """Notes a mistake and goes on, so that the user hears of all of them at once."""
    try:
        yield
    except UserError as error:
        problems += error.problems


def model_problems(config: Config, model: Architecture) -> Iterator[str]:
    """The rules that need only the model's config.json."""
    yield from layout_problems(config.parallel, model)
    if not config.run.replay:
        yield from server_layout_problems(config.rollout.tensor, model)


def open_prompts(config: Config, folder: Path, model: Architecture) -> tuple[Prompts, int]:
    """Also the context to serve: room for text that takes more tokens when read than when it was sampled."""
    prompts = Prompts(config.prompts, Tokenizer(folder))
    problems = list(prompts.context_problems(config.data.max_tokens, model.context))
    if prompts.tokenizer.size > model.vocabulary:
        problems.append(
            f"{folder}: the tokenizer has {prompts.tokenizer.size} ids, but the model only {model.vocabulary}."
        )
    if problems:
        raise UserError(*problems)
    return prompts, min(model.context, 2 * max(prompts.longest(config.data.max_tokens).values()))


def preflight(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    problems = list(known_problems)
    steps, context, model, prompts, file = config.run.steps, 0, None, None, None
    if config.model.path:
        with collecting(problems):
            folder = locate_model(config.model.path, ASSETS)
            model = read_architecture(folder)
            problems += model_problems(config, model)
    with collecting(problems):
        if config.run.replay:
            steps = recorded_steps(config.run)
        else:
            file = JsonLines(config.data.path, config.data.column)
            next(iter(file), None)
    if model and not config.run.replay and not any(prompt_problems(config.prompts)):
        with collecting(problems):
            prompts, context = open_prompts(config, folder, model)
    if problems:
        raise UserError(*problems)

    # The slow checks, which read or download a great deal, come only now.
    assert model
    corpus = (
        Corpus(file, config.data.max_tokens, prompts.tokenizer.token_starts, config.run.seed)
        if file and prompts
        else None
    )
    folder = locate_model(config.model.path)
    if is_megatron(folder):
        files = [folder / name for name in read_manifest(folder)["files"]]
    else:
        files = sorted({stored.file for stored in index_hf(folder, model).values()})
    fingerprints = {"model": _fingerprint(model, [*files, *folder.glob("tokenizer.json")])}
    return Inputs(
        folder,
        model,
        steps,
        fingerprints | ({"corpus": corpus.fingerprint} if corpus else {}),
        context,
        prompts,
        corpus,
    )


def _fingerprint(model: Architecture, files: Sequence[Path]) -> str:
    """From 64 stretches of each file: enough to tell trained weights apart without reading 60 GB."""
    sizes = model.model_type, model.layers, model.heads, model.active_experts, sorted(model.rope.items())
    digest = hashlib.sha256(repr(sizes).encode())
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for part in range(64):
                file.seek(size * part // 64)
                digest.update(file.read(2**16))
    return digest.hexdigest()[:16]
