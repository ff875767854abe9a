"""Chooses the layout of a run or of an evaluation, for a cluster's nodes or for this machine."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import psutil

from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.config.gpus import find_card
from megatron_alive.config.keys import flatten, stated_values, with_values
from megatron_alive.config.layout import server_problems
from megatron_alive.config.recipes import overrides_in
from megatron_alive.config.schema import Config
from megatron_alive.config.variants import resolve
from megatron_alive.driver.preflight import settled
from megatron_alive.launch.cluster import Cluster
from megatron_alive.models.architecture import Architecture
from megatron_alive.plan.estimate import make_plan
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.plan.memory import served_bytes
from megatron_alive.plan.search import LAYOUT_KEYS, as_settings, best_layout, held_values
from megatron_alive.plan.shipped_models import planned_model
from megatron_alive.process.machine import gpu_name, visible_gpus
from megatron_alive.process.placement import OWN_SERVER_MEMORY, cluster_placement
from megatron_alive.records.folder import RunFolder, named_weights
from megatron_alive.records.saved_config import read_saved_settings

# A run keeps its layout while these stay as they were.
CHOSEN_BY = tuple(f"plan.{key}" for key in ("chosen_for_gpus", "gpu", "gpus_per_node", "host_memory_gb", "rank_by"))
# An evaluation's weights should take no more of a server's memory than this. With less cache, few answers run at once.
WEIGHTS_SHARE = 0.5


def with_hardware(config: Config, cluster: Cluster | None, typed: Collection[str] = ()) -> Config:
    """Returns the config with what is known of the cluster's nodes under `plan`, but for the keys that were `typed`."""
    known = _hardware(cluster)
    # A job cannot have other nodes than the cluster's.
    return with_values(config, {key: known[key] for key in known if key not in typed or key == "plan.gpus_per_node"})


def _hardware(cluster: Cluster | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if cluster and not cluster.is_local:
        values = cluster.model_dump(include={"gpu", "gpus_per_node", "host_memory_gb"})
        values["exclusive"] = cluster.sbatch_options.get("exclusive") is True
    elif cluster and (gpus := visible_gpus()):
        gigabytes = psutil.virtual_memory().total // 10**9
        values = {"gpu": gpu_name(gpus[0]), "gpus_per_node": len(gpus), "host_memory_gb": gigabytes}
    return {f"plan.{key}": value for key, value in values.items() if value}


def _with_certain_gpu(config: Config, cluster: Cluster | None, typed: Collection[str]) -> Config:
    """A recipe may have been written for a larger GPU than the cluster has, so it can only lower the usual one."""
    config = with_hardware(config, cluster, typed)
    if "plan.gpu" in typed or "plan.gpu" in _hardware(cluster):
        return with_values(config, {"plan.gpu": config.plan.gpu or DEFAULT_GPU})
    smaller = min(config.plan.gpu or DEFAULT_GPU, DEFAULT_GPU, key=lambda name: find_card(name).bytes)
    return with_values(config, {"plan.gpu": smaller})


def warn_of_unknown_hardware(config: Config, cluster: Cluster | None, typed: Collection[str] = ()) -> None:
    """Call it once for a config whose layout was chosen."""
    if "plan.gpu" not in typed and "plan.gpu" not in _hardware(cluster):
        warn(f"The GPUs are taken to be {config.plan.gpu}s. Name yours with `gpu` in the cluster file, or plan.gpu.")
    if not config.plan.host_memory_gb:
        warn("Host memory was not checked. Give a node's with `host_memory_gb` in the cluster file.")


def with_layout(config: Config, gpus: int, cluster: Cluster | None, typed: Collection[str] = ()) -> Config:
    """Returns the config with the best layout on at most so many GPUs. It keeps the keys that the user `typed`."""
    if cluster and cluster.is_local and len(visible_gpus()) < gpus:
        raise UserError(f"--gpus is {gpus}, but this machine has {len(visible_gpus())}. Use --cluster for more.")
    if cluster and not cluster.gpus_per_node:
        raise UserError("--gpus chooses a layout for GPUs, but the cluster's gpus_per_node is 0. Leave it out.")
    config = _with_certain_gpu(config, cluster, typed)
    is_over_ssh = cluster and cluster.ssh.host  # The run's folder is then not the one of that name here.
    if not is_over_ssh and (earlier := _earlier_choice(config, gpus, typed)):
        chosen = earlier
    else:
        chosen = overrides_in(best_layout(settled(config), gpus, typed).settings)
    return with_values(config, chosen | {"plan.chosen_for_gpus": gpus})


def _earlier_choice(config: Config, gpus: int, typed: Collection[str]) -> dict[str, Any]:
    """Returns the layout of a run that the same command began. A search might differ, by lengths measured since."""
    folder = RunFolder(config.run.dir)
    saved = read_saved_settings(folder) if folder.has_begun() else {}
    now = flatten(config.model_dump(mode="json")) | {"plan.chosen_for_gpus": gpus}
    if any(saved.get(key) != now[key] for key in (*CHOSEN_BY, *held_values(config, typed))):
        return {}
    layout = {key: saved[key] for key in LAYOUT_KEYS}
    with suppress(UserError):  # Other settings may have changed, such as the schedule or the second model.
        again = with_values(config, layout)
        if _held_gpus(again) <= gpus and make_plan(settled(again)).fits:
            return layout
    return {}


def _held_gpus(config: Config) -> int:
    placement = cluster_placement(resolve(config).models, config.rollout, config.plan.gpus_per_node, on_gpu=True)
    return placement.held_slots


def describe_layout(config: Config) -> str:
    """Returns the GPUs that a job of this run holds, and the settings of its layout."""
    settings = as_settings(held_values(config, stated_values(config)))
    return f"{_held_gpus(config)} × {config.plan.gpu}: {' '.join(settings)}"


def with_evaluation_layout(
    config: Config, cluster: Cluster | None, gpus: int | None = None, typed: Collection[str] = ()
) -> Config:
    """Returns the config with servers that fit its models, on one node and at most so many `gpus`.

    A size of server that the config states is kept, as is a smaller number of them. This machine may be in use by
    others, so there it starts more than one server only if `gpus` or the config ask for them.
    """
    rollout, is_local = config.rollout, bool(cluster and cluster.is_local)
    if (rollout.urls and not config.eval.base) or (is_local and not visible_gpus()):
        return config
    on_gpu = not cluster or cluster.gpus_per_node > 0
    if on_gpu:
        config = _with_certain_gpu(config, cluster, typed)
    slots = cluster.slots if cluster and not is_local else config.plan.gpus_per_node
    slots, tensor = min(slots, gpus or slots), rollout.tensor
    if on_gpu and "tensor" not in rollout.model_fields_set:
        with suppress(UserError):  # The model is out of reach here, or another check will say what is wrong with it.
            if models := [planned_model(name).architecture for name in served_weights(config)]:
                tensor = _fitting_tensor(config, models, slots)
    servers = max(1, slots // tensor)
    if "servers" in rollout.model_fields_set or (is_local and not gpus):
        servers = min(servers, rollout.servers)
    return with_values(config, {"rollout.tensor": tensor, "rollout.servers": servers})


def served_weights(config: Config) -> list[str]:
    """Returns the models for which an evaluation starts servers. A run stands for its newest weights."""
    names = filter(None, ("" if config.rollout.urls else config.model.path, config.eval.base))
    runs = {name: RunFolder(name) for name in names}
    return [str(named_weights(run.path, prefer_export=True)) if run.is_run() else name for name, run in runs.items()]


def _fitting_tensor(config: Config, models: list[Architecture], slots: int) -> int:
    """Returns the fewest GPUs of a server that leave room for a cache, or else the most that the models can use."""
    assert config.plan.gpu
    memory = find_card(config.plan.gpu).bytes * (config.rollout.memory_share or OWN_SERVER_MEMORY)
    weights = max(served_bytes(model, config.model.dtype, config.rollout.quantization).total for model in models)
    # If no size suits them, a later check says why.
    sizes = [
        size
        for size in range(1, slots + 1)
        if not any(any(server_problems(size, model, config.rollout)) for model in models)
    ] or [1]
    if weights / sizes[-1] > memory:
        warn(
            f"The weights take {weights / 1e9:,.0f} GB, but a server on {sizes[-1]} × {config.plan.gpu} has an "
            f"estimated {sizes[-1] * memory / 1e9:,.0f} GB, so it is unlikely to start."
        )
    return next((size for size in sizes if weights / size <= WEIGHTS_SHARE * memory), sizes[-1])
