"""The speeds that a plan assumes of a GPU."""

from dataclasses import dataclass
from functools import cache

from megatron_alive.config.gpus import CARDS, find_card
from megatron_alive.config.schema import PlanConfig

# Times are modelled for this GPU unless another is named.
DEFAULT_GPU = "h100"


@dataclass(frozen=True)
class Speeds:
    """What kernels are assumed to reach, in bytes or operations a second."""

    memory: float
    products: float
    attention: float
    float32_products: float
    link: float
    network: float = 40e9  # for each GPU, in a group that spans nodes
    host: float = 25e9
    launch_seconds: float = 4e-6  # the least that any kernel takes
    gpus_per_node: int = PlanConfig().gpus_per_node

    def products_in(self, dtype: str) -> float:
        return self.float32_products if dtype == "float32" else self.products

    def among(self, ranks: int) -> float:
        """Returns the rate between a group of GPUs that lies within so many consecutive ranks."""
        return self.link if ranks <= self.gpus_per_node else min(self.link, self.network)


H100 = Speeds(memory=2.8e12, products=700e12, attention=400e12, float32_products=50e12, link=330e9)


@cache
def speeds(name: str, gpus_per_node: int = H100.gpus_per_node) -> Speeds:
    """Returns a card's speeds, taking it to reach the same fractions of its nominal figures as the H100."""
    card, h100 = find_card(name), CARDS["h100"]
    return Speeds(
        memory=H100.memory * card.memory_gb_s / h100.memory_gb_s,
        products=H100.products * card.bf16_tflops / h100.bf16_tflops,
        attention=H100.attention * card.bf16_tflops / h100.bf16_tflops,
        float32_products=H100.float32_products * card.fp32_tflops / h100.fp32_tflops,
        link=H100.link * card.link_gb_s / h100.link_gb_s,
        gpus_per_node=gpus_per_node,
    )
