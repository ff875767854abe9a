"""The quickstart through NeMo-Run's local executor: alive nemo-run examples/nemo_run_laptop.py [key=value ...]"""

import sys

import nemo_run as run

from megatron_alive.launch.nemo import add_training

with run.Experiment("alive-laptop") as experiment:
    add_training(experiment, run.LocalExecutor(), "quickstart", "run.dir=runs/laptop", *sys.argv[1:])
    experiment.run(tail_logs=True)
