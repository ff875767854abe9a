"""A lagging step beside its two sides alone, with the real server and the real trainer on a core each."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch

from megatron_alive.base.key import run_key
from megatron_alive.models.locate import locate_model
from megatron_alive.process.agent import reserved_port
from megatron_alive.records.folder import RunFolder
from tools.bench.figures import REPEATS, Figure, spread
from tools.bench.work import SMOL, prose, random_model

ALIVE = sys.executable, "-m", "megatron_alive.cli"
STALENESS = 2
# Steps of a repeat. The first and last steps of a lagging run do not count: its servers are filling, or draining.
STEPS, FILLING = 4, STALENESS + 1


def measure(scratch: Path) -> Iterator[Figure]:
    """Always on the CPU. The driver shares the trainer's core."""
    settings = random_grpo_run(scratch, width=256, layers=4)

    def train(staleness: int, steps: int) -> list[dict[str, float]]:
        run = scratch / f"run-{staleness}"
        own = f"run.dir={run}", f"run.steps={steps}", f"rollout.max_staleness={staleness}"
        subprocess.run([*ALIVE, "train", *settings, *own, f"rollout.urls=[{url}]"], check=True)
        return RunFolder(run).read_metrics()

    with server_on_another_core(settings, scratch) as url:
        alone = train(0, 1 + STEPS)[1:]
        lagging = train(STALENESS, FILLING + REPEATS * STEPS + STALENESS)[FILLING:-STALENESS]
    generating, updating, publishing = (
        fmean(step[f"seconds/{key}"] for step in alone) for key in ("selfplay", "update", "publish")
    )
    seconds = [
        fmean(step["seconds/step"] for step in lagging[first:][:STEPS]) for first in range(0, len(lagging), STEPS)
    ]
    parts = f"generating {generating:.1f} s, updating {updating:.1f} s, publishing {publishing:.1f} s"
    details = f"{spread(seconds)}; alone, {parts}"
    over_slower = [step / max(generating, updating) for step in seconds]
    yield Figure("A lagging step over its slower side alone", over_slower, "{:.2f}×", at_most=1.15, details=details)


@contextmanager
def server_on_another_core(settings: list[str], scratch: Path) -> Iterator[str]:
    """Yields its URL. From then on this process, and all that it starts, keep to a second core and off any GPU."""
    server_core, trainer_core, *_ = sorted(os.sched_getaffinity(0))
    os.environ.update(ALIVE_KEY=run_key(), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    os.sched_setaffinity(0, [trainer_core])
    serve = "taskset", "-c", str(server_core), *ALIVE, "serve", *settings
    with (
        reserved_port("127.0.0.1") as port,
        (scratch / "server.log").open("w") as log,
        subprocess.Popen([*serve, f"--port={port}"], stdout=log) as server,
    ):
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def random_grpo_run(scratch: Path, width: int, layers: int) -> list[str]:
    """Returns the settings of a GRPO run on a random model, whose responses all reach their limit."""
    sizes = {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": 2,
    }
    torch.manual_seed(0)
    model = random_model(
        scratch / "model",
        "qwen3",
        torch.float32,
        num_hidden_layers=layers,
        head_dim=64,
        vocab_size=49152,
        tie_word_embeddings=True,
        **sizes,
    )
    for file in locate_model(SMOL, ["tokenizer*"]).glob("tokenizer*"):
        (model / file.name).symlink_to(file)
    questions = scratch / "questions.jsonl"
    questions.write_text("".join(json.dumps({"question": prose(n, 3), "answer": "-"}) + "\n" for n in range(200)))
    return [
        "grpo", f"model.path={model}", "model.dtype=float32", f"data.path={questions}", "data.max_tokens=256",
        "selfplay.documents_per_step=2", "selfplay.tasks_per_document=2", "selfplay.solutions_per_task=16",
        "selfplay.matcher=tools.bench.grpo:coin", "prompts.style=plain", "prompts.plain_format={prompt}",
        "prompts.question={question}", "prompts.solver.template={query}", "prompts.solver.pattern=(?s)(.+)",
        "prompts.solver.stop=[]", "prompts.solver.max_tokens=64", "rollout.cpu_cache_gb=1", "checkpoint.every=0",
        "run.tensorboard=false",
    ]  # fmt: skip
