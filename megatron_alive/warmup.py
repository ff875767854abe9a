"""The first two stages of a staged warm-up. The third is the training loop."""

from collections.abc import Callable, Sequence
from pathlib import Path

from megatron_alive.checkpoint.history import Progress
from megatron_alive.config.schema import Config
from megatron_alive.errors import UserError
from megatron_alive.experience import Live
from megatron_alive.policy import Policy
from megatron_alive.report.folder import RunFolder
from megatron_alive.report.samples import staged_steps
from megatron_alive.report.terminal import say
from megatron_alive.teacher.staged import Staged


def generate(config: Config, policies: Sequence[Policy], run: Path, check: Callable[[], None]) -> None:
    """Constructs and solves every step of the warm-up with the starting weights."""
    staged = Staged(config, run)
    live = Live(config, policies, run, check, staged)
    for number, step in enumerate(staged.ungenerated()):
        check()
        if number == 0 or any(policy.servers and policy.servers.lost for policy in policies):
            live.publish(0)
        live.gather(Progress(step - 1, (step - 1) * config.selfplay.records_per_step))
        say(f"step {step}/{len(staged.steps)} | {staged.write(step)} solutions for the teacher")
    say(f"The solutions are in {run / 'warmup'}. Next, where the teacher can be reached: alive warmup review")


def review(config: Config) -> None:
    folder = RunFolder(config)
    if not config.teacher.url:
        raise UserError("teacher.url is not set.")
    if not staged_steps(folder.path):
        raise UserError(f"{folder.path} has no warmup/ to review. Run `alive warmup generate` first.")
    with folder.locked():
        staged = Staged(config, folder.path)
        tokens = staged.review()
    missing = len(staged.ungenerated())
    following = f"{missing} step(s) are not generated yet." if missing else "Next: alive warmup train"
    say(f"The reviews are in {folder.path / 'replies'}, and took {tokens:,} tokens in all. {following}")
