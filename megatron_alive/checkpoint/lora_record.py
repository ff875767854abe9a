"""What the manifest of a LoRA checkpoint says of its adapters, and of the model that they adapt."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError
from megatron_alive.checkpoint.fingerprint import has_fingerprint
from megatron_alive.checkpoint.manifest import LORA, START, read_manifest
from megatron_alive.models.adapters import Lora
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import locate_model


@dataclass(frozen=True)
class LoraRecord:
    lora: Lora
    dtype: str
    base: str  # a hub name or an absolute path
    base_fingerprint: str

    @property
    def public_base(self) -> str:
        """Returns the base's name on the hub if it lies in the hub's cache, which other machines do not have."""
        cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/[^/]+$", self.base)
        return "/".join(cached.groups()) if cached else self.base

    def for_manifest(self) -> dict[str, Any]:
        lora = vars(self.lora) | {"targets": sorted(self.lora.targets)}
        return {LORA: lora | {"dtype": self.dtype, "base": self.base, "base_fingerprint": self.base_fingerprint}}


def read_lora_record(checkpoint: Path) -> LoraRecord | None:
    """Returns None for a checkpoint of whole weights."""
    saved = read_manifest(checkpoint).get(LORA)
    if saved is None:
        return None
    lora = Lora(saved["rank"], saved["alpha"], frozenset(saved["targets"]))
    return LoraRecord(lora, saved["dtype"], saved["base"], saved["base_fingerprint"])


def locate_base(checkpoint: Path, record: LoraRecord) -> Path:
    """Returns the folder of the frozen weights, and raises unless they are those that were trained on."""
    for parent in checkpoint.resolve().parents[:3]:  # Its run may have kept them, and may have moved since.
        for kept in parent.glob(f"{START}/[!.]*"):
            with suppress(UserError):
                if has_fingerprint(kept, read_architecture(kept), record.base_fingerprint):
                    return kept
    needs = f"{checkpoint} holds only LoRA's adapters, and needs the model that they were trained on, {record.base}."
    try:
        base = locate_model(record.base)
        is_the_same = has_fingerprint(base, read_architecture(base), record.base_fingerprint)
    except UserError as error:
        raise UserError(f"{needs} If that has moved, leave a link in its place. {error}") from None
    if not is_the_same:
        raise UserError(f"{needs} That is now another model.")
    return base


def check_same_adapters(checkpoint: Path, wanted: Lora | None) -> None:
    """Raises unless a run with these adapters, or with none, can go on from the checkpoint."""
    record = read_lora_record(checkpoint)
    saved = record.lora if record else None
    if saved != wanted:
        raise UserError(
            f"{checkpoint} was trained with {saved or 'lora.rank=0'}, so a run cannot go on from it with "
            f"{wanted or 'lora.rank=0'}. To start from its weights, give it as model.path of a new run."
        )
