"""What the checks before a run have opened: its models, its corpus and its evaluation sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from megatron_alive.base.errors import UserError
from megatron_alive.checkpoint.lora_record import LoraRecord
from megatron_alive.config.phases import played_prompts
from megatron_alive.config.recipes import with_base_prompts
from megatron_alive.config.run_models import RunModel
from megatron_alive.config.schema import Config
from megatron_alive.corpus.stream import Corpus
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.models.architecture import Architecture
from megatron_alive.selfplay.lengths import context_problems
from megatron_alive.selfplay.prompts import Prompts
from megatron_alive.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ModelInputs:
    model: RunModel
    folder: Path
    architecture: Architecture
    # A replay has neither of these:
    context: int = 0  # the longest sequence that its servers must take
    prompts: Prompts | None = None
    lora_record: LoraRecord | None = None  # for its checkpoints, if it trains adapters
    kept_assets: Path | None = None  # the run's own copy of the config and the tokenizer

    @property
    def assets(self) -> Path:
        return self.kept_assets or self.folder


@dataclass(frozen=True)
class Inputs:
    config: Config
    models: Sequence[ModelInputs]  # the policy first
    corpus: Corpus | None = None
    eval_sets: Sequence[EvalSet] = ()
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each model and of the corpus
    is_rehearsal: bool = False  # as in a smoke test

    @property
    def policy(self) -> ModelInputs:
        return self.models[0]


def suited_to_model(config: Config, folder: Path) -> Config:
    """Gives a base model prompts with examples, where the config leaves a role's prompt to the default."""
    for_base_model = with_base_prompts(config)
    if config.prompts.style == "chat" or for_base_model.prompts == config.prompts or Tokenizer(folder).is_for_chat:
        return config
    return for_base_model


def with_prompts(inputs: ModelInputs) -> ModelInputs:
    """Loads a model's tokenizer, and checks that every role's longest sequence fits the model."""
    config, architecture = inputs.model.config, inputs.architecture
    prompts = Prompts(played_prompts(config), Tokenizer(inputs.folder))
    longest = prompts.longest(config.data.max_tokens)
    problems = list(context_problems(config.prompts, config.data.max_tokens, longest, architecture.context))
    if prompts.tokenizer.size > architecture.vocabulary:
        problems.append(
            f"{inputs.folder}: the tokenizer has {prompts.tokenizer.size} ids, but the model only "
            f"{architecture.vocabulary}."
        )
    if problems:
        raise UserError(*problems)
    # Twice as much, because an output can take more tokens in a later prompt than were sampled to write it.
    return replace(inputs, prompts=prompts, context=min(architecture.context, 2 * max(longest.values())))
