"""Trains from Python: .venv/bin/python examples/quickstart.py [key=value ...]"""

import json
import sys

from megatron_alive import load_config, train

folder = train(load_config("quickstart", "run.dir=runs/example", "run.steps=2", *sys.argv[1:]))
for line in (folder / "metrics.jsonl").read_text().splitlines():
    metrics = json.loads(line)
    print(f"Step {metrics['step']} had a gradient norm of {metrics['grad_norm']:.3g}.")
