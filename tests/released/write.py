"""Writes a format's fixture: `python -m tests.released.write FOLDER`, at the commit that released that format.

It trains four steps and keeps the run as it stood after the second, together with what the last two went on to do.
The corpus, the questions and the teacher's review are model-written.
"""

import json
import os
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

from megatron_alive.cli import main
from megatron_alive.driver.checkpoints import Checkpoints
from megatron_alive.driver.periodic_eval import PeriodicEvaluation
from megatron_alive.driver.rollouts import Rollouts
from megatron_alive.rollout.client import Client
from tests.support.command import BABBLE, read_lines
from tests.support.endpoint import chat_api, completion
from tests.support.models import save_model

SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_experts": 4}
RECIPE = BABBLE | {
    "model": {"path": "model", "dtype": "float32"},
    "data": {"path": "corpus.jsonl", "max_tokens": 32},
    "selfplay": BABBLE["selfplay"] | {"documents_per_step": 2, "tasks_per_document": 3, "solutions_per_task": 3},
    "optimizer": {"lr": 1e-3, "epsilon": 1e-5},
    "parallel": {"tensor": 2, "expert": 2},
    "rollout": {"cpu_cache_gb": 1, "max_staleness": 1},
    "teacher": {"model": "stand-in", "warmup_steps": 1},
    "eval": {"heldout_documents": 2, "every": 2, "benchmarks": ["gsm8k"], "data": {"gsm8k": "sums.jsonl"}},
    "checkpoint": {"every": 2, "snapshot_every": 3},
    "run": {"dir": "run", "steps": 4, "record_samples": True},
}
RECIPE["eval"]["max_tokens"] = 8
del RECIPE["selfplay"]["reviews"]  # for the default


def write(folder):
    folder.mkdir()
    os.chdir(folder)
    save_model(Path("model"), "qwen3_moe", babbles=True, **SIZES)
    Path("recipe.yaml").write_text(json.dumps(RECIPE, indent=1))
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": f"a b c d {n * 3}"}) + "\n" for n in "efghijklmn"))
    sums = [{"question": f"{n} mod 2?", "answer": f"#### {n % 2}"} for n in range(4)]
    Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums))
    record, generate, constructions = PeriodicEvaluation.record, Client.generate, []

    async def keep_after_step_2(periodic, answered):
        await record(periodic, answered)
        if any(own.step == 2 for own in answered):
            shutil.copytree("run", "kept", ignore=shutil.ignore_patterns(".lock", ".meeting", "logs"))

    save, start_steps, started = Checkpoints.after_step, Rollouts._start_steps, []

    def noting_the_rollouts(rollouts):
        start_steps(rollouts)
        started[:] = rollouts._started

    async def save_with_the_next_step(checkpoints, progress, ahead, is_last):
        """What step 3 trains on is then in the checkpoint, and does not depend on any server."""
        await save(checkpoints, progress, await started[0] if progress.step == 2 else ahead, is_last)

    async def noting(client, request):
        if request.priority == 4 and request.prompt_ids.tolist()[6:9] == [ord(c) - ord("!") for c in "Pic"]:
            constructions.append([request.seed, request.prompt_ids.tolist()])
        return await generate(client, request)

    with (
        chat_api(lambda message: completion(f"The second step is wrong.\n{len(message) % 2}")) as api,
        patch.object(PeriodicEvaluation, "record", keep_after_step_2),
        patch.object(Client, "generate", noting),
        patch.object(Checkpoints, "after_step", save_with_the_next_step),
        patch.object(Rollouts, "_start_steps", noting_the_rollouts),
    ):
        assert main(["train", "recipe.yaml", f"teacher.url={api.url}"]) == 0
    assert main(["convert", "to-hf", "run/snapshots/step_000003", "after_step_3"]) == 0
    following = {
        "documents": [
            [line["document"] for line in read_lines(Path(f"run/episodes/step_{n:06}.jsonl"))] for n in (3, 4)
        ],
        "step_3": read_lines(Path("run/metrics.jsonl"))[2],
        "step_4_constructions": sorted(constructions),
        "teacher_requests": [request.body for request in api.requests],
    }
    Path("following.json").write_text(json.dumps(following))
    shutil.rmtree("run")
    Path("kept").rename("run")
    for events in Path("run/tensorboard").iterdir():  # Their names hold the machine's.
        events.rename(events.with_name(".".join(events.name.split(".")[:4])))
    settings = ["--data", "sums.jsonl", "--out", "evaluation", "eval.max_tokens=8", "rollout.cpu_cache_gb=1"]
    assert main(["eval", "run", "gsm8k", *settings]) == 0
    shutil.rmtree("evaluation/model/logs")
    Path("evaluation/.lock").unlink(missing_ok=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
