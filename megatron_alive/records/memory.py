"""What a run has learnt from running short of GPU memory, so that later attempts and jobs do not repeat it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_alive.actor.messages import Recomputation
from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.json_files import read_json


class MemoryRecord:
    """One model's record. It holds only for the `setup` in which it was written, and is ignored in any other."""

    def __init__(self, file: Path, setup: dict[str, Any]) -> None:
        self._file = file
        self._setup = setup
        saved = read_json(file) if file.exists() else {}
        if saved.get("setup") != setup:
            saved = {}
        # By pipeline stage, the least that it may recompute.
        self.least = {int(stage): Recomputation(**own) for stage, own in saved.get("least_recomputed", {}).items()}
        self.weights_may_stay: bool = saved.get("weights_may_stay", True)  # on the GPUs, beside colocated servers
        self.row_halvings: int = saved.get("row_halvings", 0)

    def halve_rows(self) -> None:
        self.row_halvings += 1
        self._write()

    def recompute_at_least(self, stage: int, recomputation: Recomputation) -> None:
        self.least[stage] = recomputation
        self._write()

    def always_offload_weights(self) -> None:
        self.weights_may_stay = False
        self._write()

    def _write(self) -> None:
        least = {stage: asdict(own) for stage, own in self.least.items()}
        content: dict[str, Any] = {
            "setup": self._setup,
            "least_recomputed": least,
            "weights_may_stay": self.weights_may_stay,
        }
        content["row_halvings"] = self.row_halvings
        write_atomically(self._file, json.dumps(content, indent=2).encode())
