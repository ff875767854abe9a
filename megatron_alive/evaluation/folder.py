"""The folder that `alive eval` writes. Its names are a stored format."""

import hashlib
import json
from pathlib import Path
from typing import Any

from megatron_alive.base.atomic import write_atomically
from megatron_alive.base.errors import UserError
from megatron_alive.base.json_files import read_lines
from megatron_alive.checkpoint.fingerprint import is_same_fingerprint
from megatron_alive.evaluation.eval_set import EvalSet

EVALUATION_FORMAT = 1
RESULTS = "results.json"
# Each of these is a subfolder. The base model is scored first.
BASE, MODEL = "base", "model"


def answers_file(folder: Path, eval_set: EvalSet) -> Path:
    return folder / f"{eval_set.name}.jsonl"


def stored_samples(out: Path, name: str) -> int | None:
    """Returns with how many samples a question the folder's answers to a benchmark were begun, if it has any."""
    for role in (BASE, MODEL):
        keys = read_lines(out / role / f"{name}.key.json")
        if keys and read_lines(out / role / f"{name}.jsonl"):
            return keys[0].get("samples")
    return None


def claim_answers(folder: Path, eval_set: EvalSet, model_fingerprint: str, protocol: dict[str, Any]) -> None:
    """Notes what the answers in the folder depend on. Raises if it has answers that depend on anything else."""
    questions = hashlib.sha256()
    for question, prompt in zip(eval_set.questions, eval_set.prompts, strict=True):
        questions.update(repr((question.id, question.references)).encode() + prompt.tobytes())
    key = {
        "format_version": EVALUATION_FORMAT,
        "model": model_fingerprint,
        "questions": questions.hexdigest(),
        **protocol,
        **eval_set.protocol,
    }
    key_file = folder / f"{eval_set.name}.key.json"
    saved_lines = read_lines(key_file)
    saved = saved_lines[0] if saved_lines else {}
    if is_same_fingerprint(saved.get("model", ""), model_fingerprint):
        saved["model"] = model_fingerprint
    changed = [name for name in key | saved if saved.get(name) != key.get(name)]
    if changed and read_lines(answers_file(folder, eval_set)):
        raise UserError(
            f"{folder} has answers to {eval_set.name} that differ in: {', '.join(changed)}. Choose another --out."
        )
    folder.mkdir(exist_ok=True)
    write_atomically(key_file, f"{json.dumps(key)}\n".encode())


def write_results(
    folder: Path, models: dict[str, str], protocol: dict[str, Any], results: dict[str, Any], eval_sets: list[EvalSet]
) -> None:
    """Writes results.json. An eval set that departs from the protocol says how, under `protocols`."""
    content = {"format_version": EVALUATION_FORMAT, "models": models, "protocol": protocol, "results": results}
    if protocols := {eval_set.name: eval_set.protocol for eval_set in eval_sets if eval_set.protocol}:
        content["protocols"] = protocols
    write_atomically(folder / RESULTS, json.dumps(content, indent=2, ensure_ascii=False).encode())
