"""Brings a run's stored settings to the present format. Nothing else knows what an earlier format meant."""

from pathlib import Path
from typing import Any

from megatron_alive.base.errors import UserError

RUN_FORMAT = 2
FIRST_FORMAT = "written_by.first_format_version"  # the format in which the run began

# What a run of format 1 did, for each setting that it did not store or whose default was another.
FORMAT_1 = {
    "data.question_in_every_chunk": False,
    "selfplay.reviews": "all",
    "selfplay.replace_repeats": False,
    "selfplay.hide_target_from_fcp": False,
    "selfplay.matcher": "exact",
    "prompts.style": "auto",
    "objective.averaging": "sequence",
    "eval.heldout_documents": 0,
    "eval.heldout_share": 1.0,
    "eval.every": 0,
    "eval.samples": 1,
    "eval.stop_on_decline": False,
    "run.patience": 0,
}


def migrated(saved: dict[str, Any], file: Path) -> dict[str, Any]:
    """Returns what a run's config.yaml holds, by dotted key, as this release would have written it."""
    version = saved.get("format_version", RUN_FORMAT)
    if "format_version" in saved:
        saved = _without_default_keys(saved)
    if version == RUN_FORMAT:
        return saved
    if version != 1:
        raise UserError(f"{file} has format {version!r}; this release reads up to {RUN_FORMAT}. Upgrade it.")
    saved = FORMAT_1 | saved | {"format_version": RUN_FORMAT, FIRST_FORMAT: 1}
    saved.pop("run.accept_changes", None)  # It holds for one command.
    saved.setdefault("written_by.legacy_order", True)
    if saved["prompts.style"] == "auto" and _has_chat_template(file.parent, saved):  # Even a base model got it.
        saved["prompts.style"] = "chat"
    return saved


def _without_default_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases stored OpenAI's variable even without an API. One that is named later must not get that key."""
    unchosen = [f"{name}.key_variable" for name in ("teacher", "constructor") if not saved.get(f"{name}.url")]
    return {key: value for key, value in saved.items() if not (key in unchosen and value == "OPENAI_API_KEY")}


def _has_chat_template(run: Path, saved: dict[str, Any]) -> bool:
    """Tells whether the run's model has one, by its own folder or by the copies that lie with the run's weights."""
    for weights in (run / "hf", *run.glob("checkpoints/step_*"), Path(saved.get("model.path", run))):
        settings = weights / "tokenizer_config.json"
        if any(weights.glob("chat_template.*")) or (settings.is_file() and b'"chat_template"' in settings.read_bytes()):
            return True
    return False
