"""Knows stored answers by what made them, in a run and in `alive eval`.

Beside each file of answers lies its key, which is a stored format. Answers are reused only under the same key.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_lines
from megatron_alive.checkpoint.fingerprint import is_same_fingerprint
from megatron_alive.config.schema import EvalConfig, ModelConfig, RolloutConfig
from megatron_alive.evaluation.eval_set import EvalSet
from megatron_alive.evaluation.prompting import INSTRUCTION
from megatron_alive.text.tokenizer import Thinking

KEY_FORMAT = 2
# Format 1 did not record these.
ADDED_IN_FORMAT_2 = ("float32_head", "server")

Key = dict[str, Any]


def usual_protocol(settings: EvalConfig, thinking: Thinking, is_chat: bool) -> dict[str, Any]:
    """Returns how questions are asked, unless an eval set departs from it."""
    samples = settings.samples or 1
    return {
        "prompt": f"zero-shot, {'chat' if is_chat else 'plain'}: {INSTRUCTION.format('…')}",
        "thinking": thinking,
        "temperature": settings.temperature_for(samples),
        **({"top_p": settings.top_p} if settings.top_p < 1 else {}),  # A key without it means 1.
        "samples": samples,
        "max_tokens": settings.max_tokens,
    }


def own_serving(model: ModelConfig, rollout: RolloutConfig) -> dict[str, Any]:
    """Returns what, beside the model, shapes the outputs of a server that is started with these settings."""
    server = digest([rollout.arguments]) if rollout.arguments else None
    quantised = {} if rollout.quantization == "none" else {"quantization": rollout.quantization}
    return {"dtype": model.dtype, "float32_head": model.float32_head, "server": server} | quantised


def digest(values: Iterable[object]) -> str:
    """Returns a short hash of values that JSON can hold."""
    return hashlib.sha256(json.dumps(list(values), sort_keys=True).encode()).hexdigest()[:16]


def questions_fingerprint(eval_set: EvalSet) -> str:
    """Identifies the questions and their references, however they are asked and judged."""
    return digest(
        (question.id, question.text, question.references, repr(question.earlier_turns))
        for question in eval_set.questions
    )


def answers_key(eval_set: EvalSet, model: str, protocol: dict[str, Any]) -> Key:
    """Returns what the answers depend on. `model` holds a fingerprint, and `protocol` says how it is served too."""
    questions = hashlib.sha256()
    for question, prompt in zip(eval_set.questions, eval_set.prompts, strict=True):
        questions.update(repr((question.id, question.references)).encode() + prompt.tobytes())
    key = {"format_version": KEY_FORMAT, "model": model, "questions": questions.hexdigest()}
    return dict(json.loads(json.dumps(key | protocol | eval_set.protocol)))  # as it will be read back


def key_file(answers: Path) -> Path:
    return answers.with_suffix(".key.json")


def read_key(answers: Path) -> Key:
    """Returns the key of these answers, which is empty if they have none. Raises if the file is not one of ours."""
    file = key_file(answers)
    if not (file.exists() and file.stat().st_size):
        return {}
    key, *_ = read_lines(file) or [{}]
    if not {"format_version", "model", "questions"} <= key.keys():
        raise UserError(f"{file} was not written by an evaluation, so it is not replaced. Choose another folder.")
    if key["format_version"] not in range(1, KEY_FORMAT + 1):
        raise UserError(f"{file} has format {key['format_version']!r}; this release reads up to {KEY_FORMAT}.")
    return key


def write_key(answers: Path, key: Key) -> None:
    answers.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(key_file(answers), f"{json.dumps(key)}\n".encode())


def key_differences(answers: Path, key: Key) -> list[str]:
    """Names what was different when the answers in this file were made. Without any answers, that is nothing."""
    saved = read_key(answers)
    if not (answers.exists() and answers.stat().st_size):
        return []
    saved = _migrated(saved, key)
    if is_same_fingerprint(saved.get("model", ""), key["model"]):
        saved["model"] = key["model"]
    return [name for name in key | saved if saved.get(name) != key.get(name)]


def _migrated(saved: Key, present: Key) -> Key:
    """Takes what an earlier format did not record to have been as it is now."""
    if saved.get("format_version") != 1:
        return saved
    unknown = list(ADDED_IN_FORMAT_2)
    if " " in saved["model"]:  # It is a running server, for which the command's own dtype was stored.
        unknown.append("dtype")
    return saved | {"format_version": KEY_FORMAT} | {name: present.get(name) for name in unknown}
