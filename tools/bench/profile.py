"""Where our update's time goes: by operator on a CPU, and by kernel on a GPU."""

from collections import Counter
from pathlib import Path

from torch.autograd import DeviceType
from torch.profiler import profile

from megatron_alive.actor.data_parallel import shard_updates
from megatron_alive.actor.settings import actor_settings
from megatron_alive.models.architecture import read_architecture
from megatron_alive.objective.samples import split_into_updates
from tools.bench.figures import timed
from tools.bench.machine import ON_GPU
from tools.bench.ours import trainer_config, worker_here
from tools.bench.updates import SETTINGS, Work

LISTED = 24


def operators(work: Work, scratch: Path) -> str:
    config = trainer_config(work.model, *SETTINGS, *work.settings)
    worker = worker_here(config, work.model, scratch)
    samples = split_into_updates(work.samples, config.objective)
    (updates,) = shard_updates(samples, actor_settings(config), read_architecture(work.model), False)
    worker.step(updates, 0, None)
    with profile() as recorded:
        seconds = timed(lambda: worker.step(updates, 0, None))
    device = DeviceType.CUDA if ON_GPU else DeviceType.CPU
    times: Counter[str] = Counter()
    for event in recorded.events():
        if event.device_type == device and not (ON_GPU and event.is_user_annotation):
            times[event.name.removeprefix("aten::")[:70]] += (
                event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            )
    shares = "".join(f"\n{part / 1e6 / seconds:7.1%}  {name}" for name, part in times.most_common(LISTED))
    return f"{work.name}, {seconds:.2f} s, of which {times.total() / 1e6 / seconds:.0%} is listed or smaller:{shares}"
