"""What a job is told: one file beside its copy of the code."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from megatron_alive.config.schema import Config
from megatron_alive.launch.cluster import Cluster, gpus_to_request, job_sharing, place, place_evaluation
from megatron_alive.process.placement import Node, share_machines

FILE = "submission.json"


@dataclass(frozen=True)
class Submission:
    config: Config
    cluster: Cluster
    smoke: bool
    evaluates: bool = False  # `alive eval` in place of training

    def nodes(self) -> list[Node]:
        return place_evaluation(self.config, self.cluster) if self.evaluates else place(self.config, self.cluster)

    def machines(self) -> list[list[Node]]:
        """Returns what each of the job's machines runs."""
        if self.evaluates:
            return [[node] for node in self.nodes()]
        return share_machines(self.nodes(), job_sharing(self.config, self.cluster))

    def gpus_per_machine(self) -> int:
        """Returns how many GPUs each of the job's machines gets, which is 0 on a cluster of CPUs."""
        return gpus_to_request(self.nodes()) if self.cluster.gpus_per_node else 0

    def write(self, folder: Path) -> None:
        saved = {
            "config": self.config.model_dump(mode="json", exclude_unset=True),
            "cluster": self.cluster.model_dump(mode="json", exclude_unset=True),
            "smoke": self.smoke,
            "evaluates": self.evaluates,
        }
        (folder / FILE).write_text(json.dumps(saved, indent=2))

    @classmethod
    def read(cls, folder: Path) -> Self:
        saved = json.loads((folder / FILE).read_text())
        return cls(Config(**saved["config"]), Cluster(**saved["cluster"]), saved["smoke"], saved["evaluates"])
