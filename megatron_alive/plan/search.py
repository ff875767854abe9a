"""`alive plan --gpus N`: the layouts that fit, ranked by their time or their GPU-hours, or else what would fit."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from operator import attrgetter
from typing import Any

from megatron_alive.actor.settings import ActorSettings
from megatron_alive.base.errors import UserError
from megatron_alive.base.terminal import warn
from megatron_alive.config.gpus import CARDS, USUAL_CARDS
from megatron_alive.config.keys import with_values
from megatron_alive.config.layout import lora_problems, server_problems, valid_layouts
from megatron_alive.config.schema import Config, ParallelConfig
from megatron_alive.config.variants import resolve
from megatron_alive.plan import fit, roofline
from megatron_alive.plan.memory import RankMemory, fullest_stages, rank_memory
from megatron_alive.plan.price import planned_price
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.run import PlannedRun, TrainerSetup, checked_run
from megatron_alive.process.placement import OWN_SERVER_MEMORY, cluster_placement

MOST_GPUS = 4096
SHOWN_LAYOUTS = 5
MOST_STAGES = 16
ROW_TOKENS = (4096, 8192, 16384, 32768)
# Activations are estimated to within 15%, so a layout must have this share of them to spare.
ACTIVATION_MARGIN = 0.2
# Trainers of every number of nodes up to this are tried, and larger ones by doubling.
EVERY_NODE_COUNT = 8
# The numbers of nodes that are tried when too few GPUs were given.
MORE_NODES = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
# More GPUs are not taken to save less than this share of a run's hours, as when it mostly waits for a teacher.
LEAST_SAVING = 0.05
# What the search chooses. None of these changes what a run learns.
LAYOUT_KEYS = (
    *(f"parallel.{key}" for key in ParallelConfig.model_fields),
    "actor.recompute", "actor.row_tokens", "optimizer.offload",
    "rollout.servers", "rollout.tensor", "rollout.colocate", "rollout.memory_share", "rollout.transport",
    "constructor.servers",
)  # fmt: skip


@dataclass(frozen=True)
class Layout:
    """The fields are the keys of an entry of `layouts` in `alive plan --json`. Sizes are in bytes."""

    settings: list[str]
    gpus: int  # that a job holds, which may be fewer than were given
    trainer_gpus: int
    server_gpus: int
    shared_gpus: bool  # the same as `colocated`, for the scripts that read it
    colocated: bool
    rank_bytes: int  # on the fullest trainer GPU, without a server's share
    node_host_bytes: int
    step_seconds: roofline.StepSeconds
    hours_range: tuple[float, float]
    gpu_hours_range: tuple[float, float]
    expected_hours: float  # within the range, as is the next
    expected_gpu_hours: float


@dataclass(frozen=True)
class Search:
    given: PlannedRun  # with one rank, if the given layout fails
    gpus: int
    layouts: list[Layout]  # the best first
    would_fit: list[str]  # if there is no layout


def search_layouts(config: Config, known_problems: Sequence[str], gpus: int, typed: Collection[str] = ()) -> Search:
    """Searches the layouts. They keep the settings that the user `typed`, unless none that does so fits."""
    run, held = _simplest_run(config, known_problems, gpus), held_values(config, typed)
    try:
        given = checked_run(config)
    except UserError as error:
        given, problem = run, error.problems[0]
        warn(f"Apart from the layouts found, the figures are those of one rank, as the given layout fails: {problem}")
    search = _LayoutSearch(run, held)
    layouts = search.best(gpus)
    if held and not layouts and (layouts := _LayoutSearch(run, {}).best(gpus)):
        warn(f"No layout fits with {' '.join(as_settings(held))}, so those that were found replace that.")
    return Search(given, gpus, layouts, [] if layouts else search.what_would_fit(gpus))


def best_layout(config: Config, gpus: int, typed: Collection[str] = ()) -> Layout:
    """Returns the best layout that keeps the settings that the user `typed`, or raises with what would fit."""
    run, held = _simplest_run(config, (), gpus), held_values(config, typed)
    search = _LayoutSearch(run, held)
    if layouts := search.best(gpus):
        return layouts[0]
    problem = f"No layout of {config.model.path} fits {gpus} × {config.plan.gpu}, {config.plan.gpus_per_node} to a node"
    if held and _LayoutSearch(run, {}).best(gpus):
        raise UserError(f"{problem}, with {' '.join(as_settings(held))}. Leave that out, and one does.")
    flags = "`alive plan` takes these flags. In a cluster file, --gpu is `gpu`, and --host-memory is `host_memory_gb`."
    raise UserError("\n".join([f"{problem}.", *search.what_would_fit(gpus), flags]))


def held_values(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """Returns the config's values of those keys that the search would otherwise choose."""
    return {key: attrgetter(key)(config) for key in LAYOUT_KEYS if key in typed}


def as_settings(values: dict[str, Any]) -> list[str]:
    return [f"{key}={str(value).lower().removesuffix('.0')}" for key, value in values.items() if value is not None]


def _simplest_run(config: Config, known_problems: Sequence[str], gpus: int) -> PlannedRun:
    """Returns the run on one rank. The given layout need not suit the model, since it is about to be replaced."""
    problems = list(known_problems)
    if not 1 <= gpus <= MOST_GPUS:
        problems.append(f"--gpus is {gpus}, but should be the number of GPUs in all, from 1 to {MOST_GPUS}.")
    if not config.plan.gpu and not any(problem.startswith("plan.gpu ") for problem in problems):
        problems.append("--gpus needs to know the GPU. Add --gpu with its name, such as h100, or memory, such as 48GB.")
    one_rank: dict[str, object] = {f"parallel.{key}": 1 for key in ParallelConfig.model_fields}
    if not any(model.given_urls for model in resolve(config).models):  # The size of running servers is no choice.
        one_rank["rollout.tensor"] = 1
    return checked_run(with_values(config, one_rank | {"rollout.colocate": False}), problems)


def _on(run: PlannedRun, **hardware: object) -> PlannedRun:
    return replace(run, hardware=run.hardware.model_copy(update=hardware))


@dataclass(frozen=True)
class _Trainer:
    """One way to set the trainer up."""

    setup: TrainerSetup
    stages: list[RankMemory]  # those that may be the fullest
    needed_bytes: float  # with the margin
    seconds: float


def _trainer(run: PlannedRun, actor: ActorSettings) -> _Trainer:
    run = replace(run, trainer=replace(run.trainer, actor=actor))
    recomputed = planned_recomputation(run)
    stages = [rank_memory(run.trainer, stage, recomputed[stage]) for stage in fullest_stages(run.trainer)]
    needed_bytes = max(stage.gpu + ACTIVATION_MARGIN * stage.activations for stage in stages)
    return _Trainer(run.trainer, stages, needed_bytes, roofline.update_seconds(run, recomputed))


def _fitting(split: PlannedRun, trainers: Iterable[_Trainer]) -> Iterator[tuple[_Trainer, fit.Usage]]:
    """Yields those of the trainers that fit beside these servers."""
    for trainer in trainers:
        usage = fit.usage_of(split, trainer.stages, trainer.needed_bytes)
        if not fit.excesses(split, usage):
            yield trainer, usage


def _fastest(layouts: list[Layout]) -> list[Layout]:
    """Returns the layouts by the hours of the whole run, without those whose further GPUs hardly shorten it."""
    if not layouts:
        return []
    least_hours = min(layout.expected_hours for layout in layouts)
    enough = min(layout.gpus for layout in layouts if (1 - LEAST_SAVING) * layout.expected_hours <= least_hours)
    ranked: list[Layout] = []
    for layout in sorted(layouts, key=attrgetter("expected_hours", "gpus")):
        # Scripts rely on the order of a step's time too. A layout that gains there, and loses more, is no alternative.
        if layout.gpus <= enough and not (ranked and layout.step_seconds.total < ranked[-1].step_seconds.total):
            ranked.append(layout)
    return ranked


class _LayoutSearch:
    """Tries each way to divide the GPUs between the trainer and the servers, with the fastest trainer that fits it."""

    def __init__(self, run: PlannedRun, held: dict[str, Any]) -> None:
        assert run.gpu_bytes
        # Measured rates are those of another layout.
        self._run = _on(run, sampled_tokens_per_second=None, trained_tokens_per_second=None)
        self._held = held
        self._gpu_bytes = run.gpu_bytes
        self._slots = run.hardware.gpus_per_node
        self._tasks = run.workload.records * max((role.prefixes for role in run.workload.roles), default=0)
        if not self._tasks:  # Its servers only evaluate.
            self._tasks = max((math.ceil(answers.prefixes) for answers in run.workload.evaluation), default=0) or 1
        self._starts_servers = any(model.servers for model in run.models)
        self._server_sizes = [run.rollout.tensor]
        if self._starts_servers and not any(model.given_urls for model in run.models):
            sizes, architecture = self._choices("rollout.tensor", range(1, self._slots + 1)), run.trainer.architecture
            self._server_sizes = [size for size in sizes if not any(server_problems(size, architecture, run.rollout))]
        self._trainers_by_ranks: dict[int, list[_Trainer]] = {}

    def _choices(self, key: str, values: Iterable[Any]) -> list[Any]:
        return [self._held[key]] if key in self._held else list(values)

    def best(self, gpus: int) -> list[Layout]:
        """Returns the fastest or the cheapest layouts, as `plan.rank_by` says.

        On a host of unknown size the optimizer is offloaded only where the settings do so, or nothing else fits.
        """
        may_offload = bool(self._run.hardware.host_memory_gb) or self._run.trainer.actor.optimizer.offload
        layouts = list(self._layouts(gpus, may_offload))
        if not (layouts or may_offload):
            layouts = list(self._layouts(gpus, may_offload=True))
        if self._run.hardware.rank_by == "gpu_hours":
            return sorted(layouts, key=attrgetter("expected_gpu_hours", "expected_hours"))[:SHOWN_LAYOUTS]
        return _fastest(layouts)[:SHOWN_LAYOUTS]

    def what_would_fit(self, gpus: int) -> list[str]:
        """Returns each single change of hardware with which some layout fits."""
        changes = []
        hosts = []
        for split in self._splits(gpus):
            fitting = _fitting(_on(split, host_memory_gb=None), self._trainers(split.models[0].ranks))
            hosts += [usage.node_host for _, usage in fitting]
        if hosts:
            gigabytes = math.ceil(min(hosts) / 10**9)
            changes.append(f"It fits with {gigabytes:,} GB of host memory on each node: --host-memory {gigabytes}")
        for count in [*range(2, self._slots + 1), *(nodes * self._slots for nodes in MORE_NODES)]:
            if gpus < count <= MOST_GPUS and (layouts := self.best(count)):
                changes.append(f"It fits {count} of these GPUs{self._host_need(layouts)}: --gpus {count}")
                break
        for name in USUAL_CARDS:
            card = CARDS[name]
            on_card = _LayoutSearch(_on(self._run, gpu=name), self._held)
            if card.bytes > self._gpu_bytes and (layouts := on_card.best(gpus)):
                host_need = self._host_need(layouts)
                changes.append(f"It fits {gpus} GPU(s) of {card.gigabytes:g} GB{host_need}: --gpu {name}")
                break
        return changes or [
            "No single change of hardware is enough. Try more and larger GPUs together, a smaller model, or shorter "
            "texts."
        ]

    def _host_need(self, layouts: list[Layout]) -> str:
        """Returns a clause on the host memory that these layouts take, unless that was checked."""
        if self._run.hardware.host_memory_gb:
            return ""
        least = min(layout.node_host_bytes for layout in layouts)
        return f", with {math.ceil(least / 10**9):,} GB of host memory a node"

    def _layouts(self, gpus: int, may_offload: bool) -> Iterator[Layout]:
        for split in self._splits(gpus):
            trainers = self._trainers(split.models[0].ranks)
            allowed = (trainer for trainer in trainers if may_offload or not trainer.setup.actor.optimizer.offload)
            if not (fastest := next(_fitting(split, allowed), None)):
                continue
            # `auto` then keeps as much more for the backward pass as this split has room for.
            recompute = self._held.get("actor.recompute", "auto")
            automatic = _trainer(split, replace(fastest[0].setup.actor, recompute=recompute))
            trainer, usage = min([fastest, *_fitting(split, [automatic])], key=lambda own: own[0].seconds)
            run = replace(split, trainer=trainer.setup)
            seconds = roofline.step_seconds(run, trainer.seconds, usage.offloaded)
            price = planned_price(run, usage.offloaded)
            trainer_gpus, server_gpus = run.gpus_of_each_side
            yield Layout(
                settings=self._settings(run),
                gpus=run.placement.held_slots,
                trainer_gpus=trainer_gpus,
                server_gpus=server_gpus if self._starts_servers else 0,
                shared_gpus=run.placement.sharing.colocated,
                colocated=run.placement.sharing.colocated,
                rank_bytes=max(stage.gpu for stage in trainer.stages),
                node_host_bytes=usage.node_host,
                step_seconds=seconds,
                hours_range=price.hours,
                gpu_hours_range=price.gpu_hours,
                expected_hours=price.expected_hours,
                expected_gpu_hours=price.expected_gpu_hours,
            )

    def _splits(self, gpus: int) -> Iterator[PlannedRun]:
        """Yields the run with each number of ranks and kind of servers, and as many of those as help and have room."""
        nodes = gpus // self._slots
        node_counts = {*range(1, EVERY_NODE_COUNT + 1), *(2**power for power in range(nodes.bit_length())), nodes}
        # These are what the most servers that are of any use would leave.
        node_counts |= {nodes - math.ceil(self._tasks * tensor / self._slots) for tensor in self._server_sizes}
        # A trainer takes part of one node, or whole nodes.
        sizes = sorted({*range(1, self._slots), *(count * self._slots for count in node_counts)})
        # A task stays on one server, so a server helps only if it lowers the most tasks that any has.
        tasks = self._tasks
        useful = {math.ceil(tasks / math.ceil(tasks / count)) for count in range(1, min(tasks, gpus) + 1)}
        schedules = self._choices("rollout.colocate", (False, True)) if self._starts_servers else [False]
        for ranks, colocate, tensor in product(sizes, schedules, self._server_sizes):
            if not (0 < ranks <= gpus and self._trainers(ranks)):
                continue
            for servers in self._choices("rollout.servers", sorted(useful, reverse=True)):
                with suppress(UserError):  # These cannot take turns, or do not suit the nodes.
                    split = self._split(ranks, colocate, tensor, servers)
                    if split.placement.held_slots <= gpus:
                        if not self._starts_servers or fit.servers_have_room(split):
                            yield split
                        break

    def _split(self, ranks: int, colocate: bool, tensor: int, servers: int) -> PlannedRun:
        run = self._run
        policy, *others = [replace(model, ranks=ranks if model.trains else 0) for model in run.models]
        if colocate and "constructor.servers" not in self._held:  # More of them then take no further GPU.
            others = [replace(model, servers=servers) if model.servers else model for model in others]
        models = (replace(policy, servers=servers) if policy.servers else policy, *others)
        rollout = run.rollout
        if self._starts_servers:
            # A recipe's smaller share is meant for GPUs on which its servers take turns.
            share, transport = max(OWN_SERVER_MEMORY, rollout.memory_share or 0), rollout.transport
            if colocate:
                share = fit.largest_server_share(run, self._gpu_bytes)
                transport = "auto" if transport == "nccl" else transport
            chosen: dict[str, Any] = {"servers": servers, "tensor": tensor, "colocate": colocate, "memory_share": share}
            chosen["transport"] = transport
            chosen = {key: self._held.get(f"rollout.{key}", value) for key, value in chosen.items()}
            rollout = rollout.model_copy(update=chosen)
        placement = cluster_placement(models, rollout, self._slots, on_gpu=True)
        return replace(run, models=models, rollout=rollout, placement=placement)

    def _trainers(self, ranks: int) -> list[_Trainer]:
        """Returns the trainers of so many ranks that fit a GPU of their own, fastest first."""
        if ranks not in self._trainers_by_ranks:
            tried = (_trainer(self._run, actor) for actor in self._actors(ranks))
            fitting = [trainer for trainer in tried if trainer.needed_bytes <= self._gpu_bytes]
            self._trainers_by_ranks[ranks] = sorted(fitting, key=lambda each: (each.seconds, each.needed_bytes))
        return self._trainers_by_ranks[ranks]

    def _actors(self, ranks: int) -> Iterator[ActorSettings]:
        given = self._run.trainer
        offloads = self._choices("optimizer.offload", (False, True))
        optimizers = [given.actor.optimizer.model_copy(update={"offload": offload}) for offload in offloads]
        recomputes = self._choices("actor.recompute", (False, True))
        # A smaller row saves nothing, since the longest sequence gets a row of its own length.
        row_sizes = sorted({max(tokens, given.longest_sequence) for tokens in (0, given.actor.row_tokens, *ROW_TOKENS)})
        row_sizes = self._choices("actor.row_tokens", row_sizes)
        for parallel in valid_layouts(ranks, given.architecture):
            if any(self._held.get(f"parallel.{key}", value) != value for key, value in parallel):
                continue
            if given.actor.lora and any(lora_problems(given.actor.lora, parallel.pipeline, given.architecture)):
                continue
            tensor_spans_nodes = ranks > self._slots and self._slots % parallel.tensor
            if tensor_spans_nodes or parallel.pipeline > MOST_STAGES:
                continue
            for optimizer, recompute, tokens in product(optimizers, recomputes, row_sizes):
                yield replace(
                    given.actor, parallel=parallel, optimizer=optimizer, recompute=recompute, row_tokens=tokens
                )

    def _settings(self, run: PlannedRun) -> list[str]:
        """Returns all that the search chose, and the hardware, so that the layout holds over any recipe."""
        actor, hardware = run.trainer.actor, run.hardware
        values = {f"parallel.{key}": value for key, value in actor.parallel}
        values |= {"actor.recompute": actor.recompute, "actor.row_tokens": actor.row_tokens}
        values["optimizer.offload"] = actor.optimizer.offload
        if self._starts_servers:
            keys = "servers", "tensor", "colocate", "memory_share"
            values |= {f"rollout.{key}": getattr(run.rollout, key) for key in keys}
        elif run.models[0].given_urls:  # Running servers cannot take turns, which a recipe may ask for.
            values["rollout.colocate"] = False
        if len(run.models) > 1 and run.models[-1].servers:
            values["constructor.servers"] = run.models[-1].servers
        if run.rollout.transport != self._run.rollout.transport:
            values["rollout.transport"] = run.rollout.transport
        keys_given = [key for key in ("gpu", "gpus_per_node", "host_memory_gb") if key in hardware.model_fields_set]
        values |= {f"plan.{key}": getattr(hardware, key) for key in keys_given}
        return as_settings(values)
