"""Checks everything that can be checked before a process starts, and opens a run's inputs."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from megatron_alive.base.errors import UserError, collecting
from megatron_alive.base.plugins import check_signature
from megatron_alive.base.watchdog import WATCHDOG
from megatron_alive.checkpoint.fingerprint import model_fingerprint
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.checkpoint.manifest import is_megatron
from megatron_alive.config.layout import model_problems
from megatron_alive.config.run_models import RunModel, run_models
from megatron_alive.config.schema import Config
from megatron_alive.driver.inputs import Inputs, ModelInputs, suited_to_model
from megatron_alive.driver.kept_models import with_kept_models
from megatron_alive.driver.modes import Mode, choose_mode
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.models.prediction_layers import warn_of_prediction_layers
from megatron_alive.plan.shipped_models import SHIPPED_MODELS
from megatron_alive.records.folder import RunFolder, warn_if_stale_export
from megatron_alive.records.parent import parent_to_branch_from
from megatron_alive.records.saved_config import as_it_began


def settled(config: Config) -> Config:
    """Returns the settings that a run will really have, for whatever sizes it before `quick_checks` has run.

    That reports any fault. A shipped recipe's model has its prompts, and is not fetched for this.
    """
    with suppress(UserError):
        config = with_kept_models(as_it_began(config, RunFolder(config.run.dir)))
        if config.model.path and config.model.path not in SHIPPED_MODELS and not config.run.replay:
            config = suited_to_model(config, locate_model(config.model.path, ASSETS))
    return config


def quick_checks(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    """Raises with every mistake that shows without fetching the weights or reading past the start of a corpus file."""
    problems = list(known_problems)
    with collecting(problems):
        config = choose_mode(config).settled_config()
    with collecting(problems):
        config = with_kept_models(config)
    WATCHDOG.seconds = config.run.function_seconds
    if config.model.path and not config.run.replay:
        with collecting(problems):
            config = suited_to_model(config, locate_model(config.model.path, ASSETS))
    mode = choose_mode(config)
    problems += mode.endpoint_problems()
    with collecting(problems):
        for source in mode.corpus_sources():
            source.check_columns()
    for name, arguments in mode.plugins():
        with collecting(problems):
            check_signature(name, arguments)
    with collecting(problems):
        parent_to_branch_from(config.run)
    if config.run.wandb and not find_spec("wandb"):
        problems.append("run.wandb is set, but Weights & Biases is not installed. Run: pip install wandb")

    models = []
    if config.model.path:
        for model in run_models(config):
            with collecting(problems):
                models.append(_open_model(model, mode))
    if problems:
        raise UserError(*dict.fromkeys(problems))
    return Inputs(config, models)


def preflight(config: Config, known_problems: Sequence[str] = ()) -> Inputs:
    """Makes the quick checks, and then reads the corpus and the benchmarks, and fetches the weights."""
    inputs = quick_checks(config, known_problems)
    inputs = choose_mode(inputs.config).open_data(inputs)
    models, fingerprints = [], {}
    for opened in inputs.models:
        folder = locate_model(opened.model.config.model.path)
        architecture = read_architecture(folder)  # Whether the head is tied depends on the weights too.
        fingerprints[opened.model.path_key] = fingerprint = model_fingerprint(folder, architecture)
        if opened.model.trains:
            warn_of_prediction_layers(folder)
        if is_megatron(folder) and not opened.model.trains:
            raise UserError(f"vLLM loads a frozen constructor itself, so convert {folder} with `to-hf` first.")
        lora_record = _lora_record(opened.model.config, folder, fingerprint)
        models.append(replace(opened, folder=folder, architecture=architecture, lora_record=lora_record))
    return replace(inputs, models=models, fingerprints=fingerprints | inputs.fingerprints)


def _lora_record(config: Config, folder: Path, fingerprint: str) -> LoraRecord | None:
    if not config.lora.adapters:
        return None
    is_local = Path(config.model.path).expanduser().exists()
    base = str(folder) if is_local else config.model.path
    return LoraRecord(config.lora.adapters, config.model.dtype, base, fingerprint)


def _open_model(model: RunModel, mode: Mode) -> ModelInputs:
    folder = locate_model(model.config.model.path, ASSETS)
    warn_if_stale_export(folder)
    opened = ModelInputs(model, folder, read_architecture(folder))
    problems = list(model_problems(model.config, opened.architecture))
    with collecting(problems):
        opened = mode.open_model(opened)
    if problems:
        raise UserError(*problems)
    return opened
