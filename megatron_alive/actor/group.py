"""The driver's handle on one model's ranks. Each method is a command that all of them carry out together."""

from collections.abc import Sequence
from pathlib import Path

from megatron_alive.actor.data_parallel import UpdateResult, merge_results, shard_updates
from megatron_alive.actor.messages import RankInfo, Recomputation
from megatron_alive.actor.rpc import RankConnections
from megatron_alive.actor.settings import ActorSettings
from megatron_alive.models.architecture import Architecture
from megatron_alive.objective.samples import WeightedSample
from megatron_alive.rollout.request import Destination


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
        self._settings = settings
        self._architecture = architecture
        self.info: list[RankInfo] = connections.call("start", settings, model_folder, rendezvous)

    @property
    def kernels(self) -> str:
        """Describes the layers, optimizer and device that the ranks use."""
        return self.info[0].kernels

    def check(self) -> None:
        """Raises if a rank has failed."""
        self._connections.check()

    def set_recomputation(self, by_stage: list[Recomputation]) -> None:
        self._connections.call("set_recomputation", by_stage)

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
        sharded = shard_updates(updates, self._settings, self._architecture, importance_weights)
        arguments = [(sharded[rank.data_rank], learning_rate, profiles) for rank in self.info]
        replies = zip(*self._connections.call_each("step", arguments), strict=True)
        shares = zip(*sharded, strict=True)
        return [merge_results(*update, self._architecture) for update in zip(shares, replies, strict=True)]

    def publish(self, destination: Destination, version: str) -> dict[str, str]:
        """Sends the weights to the servers. Returns the reason for each server that did not take them."""
        return dict(self._connections.call("publish", destination, version, patience=destination.timeout)[0])

    def offload(self, keep_weights: bool) -> None:
        """Frees the GPUs of gradients and the optimizer. The weights are on them afterwards only if they are kept."""
        self._connections.call("offload", keep_weights)

    def make_room(self, servers_share: float) -> None:
        """Offloads for servers that take this fraction of each GPU. Weights that fit beside them stay."""
        self._connections.call("make_room", servers_share)

    def reload(self) -> None:
        """Brings back all that was offloaded."""
        self._connections.call("reload")

    def export(self, folder: Path) -> None:
        """Writes the weights as a Hugging Face model."""
        self._connections.call("export", folder)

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
