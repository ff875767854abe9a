"""Tells whether what a job made still fits the weights and settings around it. A job's recipe is its record."""

from pathlib import Path
from typing import Any

from megatron_alive.checkpoint.manifest import EXPORTED_STEP
from megatron_alive.config.keys import DEFAULTS
from megatron_alive.config.variants import POLICY
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.launch.status import SWEEP_RECIPES
from megatron_alive.records.folder import Budget, RunFolder

# These decide how a finished model is asked and judged, and nothing that it has learnt.
ONLY_SCORING = (
    "eval.custom", "eval.limit", "eval.samples", "eval.temperature", "eval.top_p", "eval.max_tokens",
    "eval.self_correction", "prompts.self_review",
)  # fmt: skip
# A gain needs two evaluations that agree in the settings that begin so.
PROTOCOL = (
    *ONLY_SCORING,
    "eval.livecodebench",
    "model.dtype",
    "model.float32_head",
    "prompts.style",
    "prompts.thinking",
)


def recipe_of_scores(evaluation: Path) -> Path:
    return evaluation.parents[1] / SWEEP_RECIPES / f"score_{evaluation.name}.yaml"


def _settings(evaluation: Path) -> dict[str, Any]:
    recipe = recipe_of_scores(evaluation)
    return DEFAULTS | read_yaml(recipe) if recipe.exists() else {}


def scored_other_weights(evaluation: Path, run: RunFolder) -> bool:
    """An evaluation follows the end of the budget in its recipe. The run may have gone on since."""
    if not (settings := _settings(evaluation)):
        return False
    return run.exported_step() != Budget(settings["run.steps"], settings["run.tokens"]).final_step(run.read_metrics())


def protocol_differences(evaluation: Path, base: Path) -> list[str]:
    """Returns the keys by which a model was scored otherwise than its base. A row's feedback is part of its method."""
    own, bases = _settings(evaluation), _settings(base)
    return [key for key in own if key.startswith(PROTOCOL) and own[key] != bases.get(key, own[key])]


def began_from_other_weights(run: RunFolder, parent: RunFolder) -> bool:
    """A run keeps the export that it began from, whose parent may have gone on since."""
    marker = run.start_of(POLICY) / EXPORTED_STEP
    return marker.exists() and parent.exported_step() not in (0, int(marker.read_text()))
