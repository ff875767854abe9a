"""Keeps what a run needs of its starting models in its own folder, so that saving needs nothing from outside.

That is always the config and the tokenizer. It is the weights too if they are another run's, which may prune or replace
them.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

from megatron_alive.base.atomic import atomic_folder
from megatron_alive.base.disk import explaining_a_full_disk
from megatron_alive.checkpoint.assets import copy_assets, link_or_copy
from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import Config
from megatron_alive.driver.inputs import Inputs, ModelInputs
from megatron_alive.records.folder import ORIGINS, RunFolder, is_a_runs_model, origins_of
from megatron_alive.records.parent import parent_to_branch_from


def keep_models(inputs: Inputs, folder: RunFolder) -> Inputs:
    """Returns the inputs with each model's files read from the run's folder from now on."""
    return replace(inputs, models=[_keep(model, folder.start_of(model.model.name)) for model in inputs.models])


def _keep(model: ModelInputs, target: Path) -> ModelInputs:
    source, with_weights = model.folder, is_a_runs_model(model.folder)
    if source != target:
        with explaining_a_full_disk("The starting model was not kept", target), atomic_folder(target) as copy:
            if with_weights:
                shutil.copytree(source, copy, copy_function=link_or_copy, dirs_exist_ok=True)
                (copy / ORIGINS).write_text(json.dumps([*origins_of(source), str(source)]))
            else:
                copy_assets(source, copy, dtype=None)
    if not with_weights:
        return replace(model, kept_assets=target)
    lora_record = replace(model.lora_record, base=str(target)) if model.lora_record else None
    return replace(model, folder=target, lora_record=lora_record)


def with_kept_models(config: Config) -> Config:
    """Points the settings at the weights that this run, or the one that it branches from, has kept of their models.

    A run that has not begun takes a model from its own path, for as long as one is there.
    """
    own, parent = RunFolder(config.run.dir), parent_to_branch_from(config.run)
    keeper = parent.run if parent and parent.run else own
    for model in run_models(config):
        named, kept = Path(model.config.model.path).expanduser().resolve(), keeper.start_of(model.name)
        if str(named) in origins_of(kept) and (keeper.has_begun() or not named.exists()):
            config = config.changed(model.path_key, path=str(kept))
    return config
