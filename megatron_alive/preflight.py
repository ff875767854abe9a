"""Checks everything that can be checked before a process starts, and opens a run's inputs."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatron_alive.checkpoint.architecture import Architecture, read_architecture
from megatron_alive.checkpoint.hf_index import index_hf
from megatron_alive.checkpoint.locate import ASSETS, locate_model
from megatron_alive.checkpoint.manifest import is_megatron, read_manifest
from megatron_alive.config.layout import model_problems
from megatron_alive.config.rules import prompt_problems
from megatron_alive.config.schema import Config
from megatron_alive.corpus.jsonl import JsonLines
from megatron_alive.corpus.stream import Corpus
from megatron_alive.errors import UserError, collecting
from megatron_alive.report.samples import recorded_steps
from megatron_alive.selfplay.lengths import context_problems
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


def open_prompts(config: Config, folder: Path, model: Architecture) -> tuple[Prompts, int]:
    """Also the context to serve: room for text that takes more tokens when read than when it was sampled."""
    prompts = Prompts(config.prompts, Tokenizer(folder))
    longest = prompts.longest(config.data.max_tokens)
    problems = list(context_problems(config.prompts, config.data.max_tokens, longest, model.context))
    if prompts.tokenizer.size > model.vocabulary:
        problems.append(
            f"{folder}: the tokenizer has {prompts.tokenizer.size} ids, but the model only {model.vocabulary}."
        )
    if problems:
        raise UserError(*problems)
    return prompts, min(model.context, 2 * max(longest.values()))


def quick_checks(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    """Without the weights, and without reading the corpus beyond its start."""
    problems = list(known_problems)
    steps, context, model, prompts = config.run.steps, 0, None, None
    if config.model.path:
        with collecting(problems):
            folder = locate_model(config.model.path, ASSETS)
            model = read_architecture(folder)
            problems += model_problems(config, model)
    with collecting(problems):
        if config.run.replay:
            steps = recorded_steps(config.run)
        else:
            next(iter(JsonLines(config.data.path, config.data.column)), None)
    if model and not config.run.replay and not any(prompt_problems(config.prompts)):
        with collecting(problems):
            prompts, context = open_prompts(config, folder, model)
    if problems:
        raise UserError(*problems)
    assert model
    return Inputs(folder, model, steps, {}, context, prompts)


def preflight(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    inputs, data, corpus = quick_checks(config, known_problems), config.data, None
    if inputs.prompts:
        file = JsonLines(data.path, data.column)
        corpus = Corpus(file, data.max_tokens, inputs.prompts.tokenizer.token_starts, config.run.seed)
    folder = locate_model(config.model.path)
    files = [*whole_weights(folder, inputs.model), *folder.glob("tokenizer.json")]
    fingerprints = {"model": _fingerprint(inputs.model, files)} | ({"corpus": corpus.fingerprint} if corpus else {})
    return replace(inputs, folder=folder, fingerprints=fingerprints, corpus=corpus)


def whole_weights(folder: Path, model: Architecture) -> list[Path]:
    """The files of a model's weights. Raises if any is missing or cut short."""
    if is_megatron(folder):
        return [folder / name for name in read_manifest(folder)["files"]]
    return sorted({stored.file for stored in index_hf(folder, model).values()})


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
