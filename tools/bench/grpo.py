"""A whole GRPO step, through `train`, beside TRL's."""

import json
import os
import subprocess
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from megatron_alive import train
from megatron_alive.models.architecture import read_architecture
from megatron_alive.records.folder import RunFolder
from megatron_alive.records.samples import read_samples
from megatron_alive.text.tokenizer import Tokenizer
from tools.bench.figures import REPEATS, Figure, ratios, spread
from tools.bench.machine import PEER_PRODUCTS, peak_flops
from tools.bench.ours import configured, server_environment
from tools.bench.work import endless_smol, prose, update_flops

PROMPT, RESPONSES, RESPONSE = 512, 16, 64


def coin(answer: str, _target: str = "") -> bool:
    """A reward that gives every group a spread, so that no sequence is skipped."""
    return bool(zlib.crc32(answer.encode()) % 2)


def measure(scratch: Path) -> Iterator[Figure]:
    model, prompts, run = endless_smol(scratch / "model"), scratch / "prompts.jsonl", scratch / "run"
    tokenizer = Tokenizer(model)
    texts = [tokenizer.decode(tokenizer.encode(prose(seed, 80))[:PROMPT]) for seed in range(1 + REPEATS)]
    prompts.write_text("".join(json.dumps({"question": text, "answer": "-"}) + "\n" for text in texts))
    config = configured(
        "grpo", f"model.path={model}", f"data.path={prompts}", f"data.max_tokens={PROMPT}", f"run.dir={run}",
        f"run.steps={1 + REPEATS}", "run.record_samples=true", "selfplay.documents_per_step=1",
        "selfplay.tasks_per_document=1", f"selfplay.solutions_per_task={RESPONSES}",
        f"selfplay.matcher={__name__}:coin", "prompts.plain_format={prompt}", "prompts.question={question}",
        "prompts.solver.template={query}", "prompts.solver.pattern=(?s)(.+)", "prompts.solver.stop=[]",
        f"prompts.solver.max_tokens={RESPONSE}", "rollout.cpu_cache_gb=1",
    )  # fmt: skip
    steps = RunFolder(train(config)).read_metrics()[1:]
    if {step["tokens/unshared"] for step in steps} != {RESPONSES * (PROMPT + RESPONSE)}:
        raise SystemExit(
            f"Our steps did not train the stated work, but {[s['tokens/unshared'] for s in steps]} tokens."
        )
    own, generating, updating = ([step[f"seconds/{key}"] for step in steps] for key in ("step", "selfplay", "update"))
    flops = update_flops(read_architecture(model), read_samples(RunFolder(run).samples_file(2), 2**31), shared=True)

    environment = os.environ | server_environment(config, model)
    result = scratch / "trl.json"
    for products, label in PEER_PRODUCTS.items():
        command = [sys.executable, "-m", "tools.bench.peer_trl", str(model), str(prompts), str(result), products]
        subprocess.run(command, env=environment, check=True)
        theirs = json.loads(result.read_text())[1:]
        details = (
            f"ours {spread(own)}: generating {median(generating):.1f} s, updating {median(updating):.1f} s at "
            f"{flops / median(updating) / peak_flops():.0%} of peak; TRL with vLLM {spread(theirs)}"
        )
        yield Figure(f"A whole GRPO step against TRL{label}", ratios(theirs, own), "{:.2f}×", 5, details=details)
