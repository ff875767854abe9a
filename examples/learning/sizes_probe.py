"""Asks a trained model its held-out questions again, after a positive critique, which is how FCP would be used."""

import json
from pathlib import Path
from statistics import fmean

from sizes import STEPS, critique
from transformers import AutoModelForCausalLM, AutoTokenizer

PRAISE = critique(STEPS - 1, is_sound=True)


def accuracy_after(feedback: str, run: Path) -> float:
    """With an empty feedback, this is the run's own last evaluation."""
    last = max(run.glob("evaluations/*/heldout.jsonl"))
    rows = list(map(json.loads, last.read_text().splitlines()))
    tokenizer, model = AutoTokenizer.from_pretrained(run / "hf"), AutoModelForCausalLM.from_pretrained(run / "hf")
    prompts = tokenizer([f"{row['question']} {feedback} Solve" for row in rows], return_tensors="pt")
    tokens = model.generate(**prompts, do_sample=False, max_new_tokens=STEPS + 2, pad_token_id=tokenizer.eos_token_id)
    answers = tokenizer.batch_decode(tokens[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
    return fmean(answer in row["references"] for answer, row in zip(answers, rows, strict=True))
