"""The driver's handle on one model's ranks. Each method is a command that all of them carry out together."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from megatron_alive.actor.control.rpc import RankConnections
from megatron_alive.actor.data_parallel import UpdateResult, fullest_update, merge_results, shard_hinted, shard_updates
from megatron_alive.actor.messages import MemoryUse, RankInfo, Recomputation
from megatron_alive.actor.settings import ActorSettings
from megatron_alive.base.errors import RankError
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective.samples import Logprobs, WeightedSample
from megatron_alive.rollout.request import Destination

# Float16's largest number. Weights can diverge far past it and stay finite, while the model's outputs are flat or NaN.
LARGEST_SOUND_WEIGHT = 65504


class RankGroup:
    def __init__(
        self,
        connections: RankConnections,
        settings: ActorSettings,
        architecture: Architecture,
        model_folder: Path,
        rendezvous: Path,
    ) -> None:
        """Has the ranks form their process groups through the file `rendezvous`, and load the model."""
        self._connections = connections
        self.settings = settings
        self._architecture = architecture
        self.info: list[RankInfo] = connections.call("start", settings, model_folder, rendezvous)

    @property
    def kernels(self) -> str:
        """Describes the layers, optimizer and device that the ranks use."""
        return self.info[0].kernels

    @property
    def failure(self) -> RankError | None:
        return self._connections.failure

    def stage_of(self, rank: int) -> int:
        """Returns a rank's pipeline stage. Megatron numbers the ranks stage after stage."""
        parallel = self.settings.parallel
        return rank * parallel.pipeline // parallel.processes

    def check(self) -> None:
        """Raises if a rank has failed."""
        self._connections.check()

    def set_recomputation(self, by_stage: list[Recomputation]) -> None:
        self._connections.call("set_recomputation", by_stage)

    def set_row_tokens(self, tokens: int) -> None:
        """Rows are packed here, so the ranks need not be told."""
        self.settings = replace(self.settings, row_tokens=tokens)

    def rehearse(self, longest_sequence: int) -> None:
        """Takes the largest rows that a step can have through both passes, and changes nothing."""
        self._connections.call("rehearse", fullest_update(self.settings, self._architecture, longest_sequence))

    def memory_use(self) -> list[MemoryUse]:
        """Returns that of each pipeline stage's fullest GPU."""
        by_stage: list[list[MemoryUse]] = [[] for _ in range(self.settings.parallel.pipeline)]
        for rank, use in enumerate(self._connections.call("memory_use")):
            by_stage[self.stage_of(rank)].append(use)
        return [max(uses, key=lambda use: use.filled) for uses in by_stage]

    def update(
        self,
        updates: Sequence[Sequence[WeightedSample]],
        learning_rate: float,
        importance_weights: bool,
        profiles: Path | None,
    ) -> list[UpdateResult]:
        """Takes an optimizer step for each list of samples. All of them compare with the weights before the first.

        With a folder for `profiles`, each rank writes torch's profile of all this there.
        """
        if hinted := [item for update in updates for item in update if item.sample.hinted_prompt_ids is not None]:
            scored = self._slow_logprobs(hinted)
            updates = [[replace(item, slow_logprobs=scored.get(id(item))) for item in update] for update in updates]
        sharded = shard_updates(updates, self.settings, self._architecture, importance_weights)
        arguments = [(sharded[rank.data_rank], learning_rate, profiles) for rank in self.info]
        replies = zip(*self._connections.call_each("step", arguments), strict=True)
        shares = zip(*sharded, strict=True)
        return [merge_results(*update, self._architecture) for update in zip(shares, replies, strict=True)]

    def has_sound_weights(self) -> bool:
        return all(largest <= LARGEST_SOUND_WEIGHT for largest in self._connections.call("largest_weight"))

    def _slow_logprobs(self, hinted: Sequence[WeightedSample]) -> dict[int, Logprobs]:
        """Returns the slow copy's scores by each item's `id`. Its rows are other ones, and so on other ranks."""
        rows_by_rank = shard_hinted(hinted, self.settings, self._architecture)
        rows = [rows_by_rank[rank.data_rank] for rank in self.info]
        replies = self._connections.call_each("slow_logprobs", [(own,) for own in rows])
        scored: dict[int, Logprobs] = {}
        for own_rows, reply in zip(rows, replies, strict=True):
            for row, logprobs in zip(own_rows, reply, strict=False):  # An earlier pipeline stage replies with none.
                for part in row.terms:
                    by_response = np.split(logprobs[part.tokens], part.lengths.cumsum()[:-1])
                    scored |= {id(hinted[number]): own for number, own in zip(part.numbers, by_response, strict=True)}
        return scored

    def publish(self, destination: Destination, version: str) -> dict[str, str]:
        """Sends the weights to the servers. Returns the reason for each server that did not take them."""
        return dict(self._connections.call("publish", destination, version, patience=destination.timeout)[0])

    def offload(self, keep_weights: bool) -> None:
        """Frees the GPUs of gradients and the optimizer. The weights are on them afterwards only if they are kept."""
        self._connections.call("offload", keep_weights)

    def make_room(self, servers_share: float) -> bool:
        """Offloads for servers that are given this fraction of each GPU. Returns whether any weights could stay."""
        return any(self._connections.call("make_room", servers_share))

    def measure_servers(self) -> None:
        """Has each rank note how much of its GPU the servers have taken since `make_room`."""
        self._connections.call("measure_servers")

    def reload(self) -> None:
        """Brings back all that was offloaded."""
        self._connections.call("reload")

    def export(self, folder: Path, assets: Path | None = None) -> None:
        """Writes a Hugging Face model, with the config and tokenizer from `assets`, or else the starting model's."""
        self._connections.call("export", folder, assets)

    def export_adapter(self, folder: Path, base: str) -> None:
        """Writes LoRA's factors as a PEFT adapter for the model of that name."""
        self._connections.call("export_adapter", folder, base)

    def save(self, folder: Path, with_optimizer: bool) -> int:
        """Writes a Megatron checkpoint's tensors. Returns the number of updates that the optimizer has made."""
        return int(self._connections.call("save", folder, with_optimizer)[0])

    def load(self, folder: Path, updates: int | None) -> None:
        """Reads a checkpoint, with the optimizer's state after so many updates. With None, that starts anew."""
        self._connections.call("load", folder, updates)

    def checksums(self, folder: Path) -> dict[str, int]:
        """Returns the checksum of each of a checkpoint's files. The ranks share the reading."""
        return {name: value for own in self._connections.call("checksums", folder) for name, value in own.items()}

    def peak_bytes(self) -> int:
        """Returns the most memory that any rank has held."""
        return int(max(self._connections.call("peak_bytes")))
