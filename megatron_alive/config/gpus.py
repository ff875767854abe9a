"""The GPUs that `plan.gpu` can name, and how their names and sizes of memory are read."""

import re
from dataclasses import dataclass, replace

from pydantic_core import PydanticCustomError


@dataclass(frozen=True)
class Card:
    """A GPU's nominal figures. Its size is counted in units of 10^9 bytes, which is a little less than it has."""

    gigabytes: float
    memory_gb_s: float
    bf16_tflops: float  # dense
    fp32_tflops: float  # without tensor cores
    link_gb_s: float  # to the node's other GPUs, in one direction
    has_grouped_kernel: bool = False  # in torch, for all of a layer's experts at once

    @property
    def bytes(self) -> int:
        return round(self.gigabytes * 10**9)


CARDS = {
    "rtx3090": Card(24, 936, 71, 36, 32),
    "rtx4090": Card(24, 1008, 165, 83, 32),
    "a10": Card(24, 600, 125, 31, 32),
    "a10g": Card(24, 600, 70, 35, 32),
    "l4": Card(24, 300, 121, 30, 32),
    "rtx5090": Card(32, 1792, 210, 105, 64),
    "a100-40gb": Card(40, 1555, 312, 19.5, 300),
    "a40": Card(48, 696, 150, 37, 32),
    "a6000": Card(48, 768, 155, 39, 32),
    "rtx6000ada": Card(48, 960, 364, 91, 32),
    "l40": Card(48, 864, 181, 90, 32),
    "l40s": Card(48, 864, 362, 92, 32),
    "a100": Card(80, 2039, 312, 19.5, 300),
    "a100-pcie": Card(80, 1935, 312, 19.5, 32),
    "a800": Card(80, 2039, 312, 19.5, 200),
    "h100": Card(80, 3350, 989, 67, 450, has_grouped_kernel=True),
    "h100-pcie": Card(80, 2000, 756, 51, 64, has_grouped_kernel=True),
    "h800": Card(80, 3350, 989, 67, 200, has_grouped_kernel=True),
    "h100-nvl": Card(94, 3900, 835, 60, 64, has_grouped_kernel=True),
    "h20": Card(96, 4000, 148, 44, 450, has_grouped_kernel=True),
    "h200": Card(141, 4800, 989, 67, 450, has_grouped_kernel=True),
    "b200": Card(180, 7700, 2250, 75, 900, has_grouped_kernel=True),
}
# The usual card of each size. A GPU that is given by its memory alone gets the speeds of the nearest.
USUAL_CARDS = ("rtx4090", "a100-40gb", "l40s", "h100", "h200", "b200")
SHORT_NAMES = {"3090": "rtx3090", "4090": "rtx4090", "5090": "rtx5090", "rtxa6000": "a6000", "6000ada": "rtx6000ada"}
LARGEST_GPU_GB = 1000
UNIT_BYTES = {"m": 10**6, "g": 10**9, "t": 10**12, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SIZE = re.compile(r"(?<![a-z\d.])(\d{1,9}(?:\.\d{1,9})?) ?([mgt]i?)b?(?![a-z\d])")
# What nvidia-smi and data sheets add to a name without changing the card.
_FILLER = re.compile(r"nvidia|geforce|tesla|generation|tensor|core|gpu|hgx|dgx|sxm\d?|hbm\d?e?")
_VARIANTS = ("pcie", "nvl")


def find_card(name: str) -> Card:
    """Returns the card of a name that `standard_name` gave."""
    if name in CARDS:
        return CARDS[name]
    gigabytes = float(name.rpartition("-")[2].removesuffix("gb"))
    return replace(CARDS[speeds_from(name)], gigabytes=gigabytes)


def speeds_from(name: str) -> str:
    """Returns the known card whose speeds stand for those of a name that `standard_name` gave."""
    if name in CARDS:
        return name
    model, _, size = name.rpartition("-")
    gigabytes = float(size.removesuffix("gb"))
    return model or min(USUAL_CARDS, key=lambda usual: abs(CARDS[usual].gigabytes - gigabytes))


def standard_name(given: object) -> str:
    """Returns `h100` for "NVIDIA H100 80GB HBM3", `48gb` for 48, and `h20-141gb` for a card of an unusual size."""
    text = str(given).lower().replace("_", " ").strip()
    if text not in SHORT_NAMES and re.fullmatch(r"[\d.]+", text):
        text += "gb"
    size = _SIZE.search(text)
    gigabytes = round(_gigabytes(size), 1) if size else None
    words = [word for word in re.split(r"[\s-]+", _SIZE.sub("", text, count=1)) if word and not _FILLER.fullmatch(word)]
    model = _known_model(words)
    is_possible_size = gigabytes is None or 1 <= gigabytes <= LARGEST_GPU_GB
    if model and gigabytes in (None, CARDS[model].gigabytes):
        return model
    if model and is_possible_size:
        return f"{model}-{gigabytes:g}gb"
    if gigabytes and is_possible_size and not words and not text.startswith("-"):
        return f"{gigabytes:g}gb"
    raise PydanticCustomError(
        "gpu",
        f"it should be the GPU's memory, such as 48GB, from 1 to {LARGEST_GPU_GB} GB, or one of: {', '.join(CARDS)}",
    )


def as_gigabytes(given: object) -> object:
    """Returns a size such as 512GB or 1.5TB in GB. Anything else is left to be checked as a number."""
    size = _SIZE.fullmatch(given.strip().lower()) if isinstance(given, str) else None
    return _gigabytes(size) if size else given


def _known_model(words: list[str]) -> str | None:
    """Returns the card that these words name. A variant without figures of its own counts as the plain card."""
    model = "".join(word for word in words if word not in _VARIANTS)
    model = SHORT_NAMES.get(model, model)
    candidates = [*(f"{model}-{word}" for word in words if word in _VARIANTS), model]
    return next((name for name in candidates if name in CARDS), None)


def _gigabytes(size: re.Match[str]) -> float:
    return float(size[1]) * UNIT_BYTES[size[2]] / 10**9
