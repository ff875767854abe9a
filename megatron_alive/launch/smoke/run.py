"""Takes a smoke test through its stages, the cheapest first, and stops at the first that fails."""

import json
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from typing import Any

from megatron_alive.base.errors import Interrupted, RunError, UserError
from megatron_alive.base.json_files import read_json
from megatron_alive.base.key import run_key
from megatron_alive.base.stop import Stop
from megatron_alive.base.terminal import printable, say
from megatron_alive.checkpoint.manifest import START, read_manifest
from megatron_alive.config.run_models import run_models
from megatron_alive.config.schema import Config
from megatron_alive.driver.actor import Actor
from megatron_alive.driver.checkpoints import check_disk
from megatron_alive.driver.inputs import ModelInputs
from megatron_alive.driver.processes import Agents, running_ranks
from megatron_alive.driver.train import train_at
from megatron_alive.launch.resources import REMEDY, Needs, Resources, shortfall
from megatron_alive.launch.smoke.projection import project
from megatron_alive.launch.smoke.steps import judge_steps, rehearsals
from megatron_alive.launch.smoke.verdict import Check, Verdict, outline
from megatron_alive.launch.smoke.versions import server_kernels, versions_in
from megatron_alive.models.architecture import read_architecture
from megatron_alive.models.locate import ASSETS, locate_model
from megatron_alive.plan.disk import disk_needs
from megatron_alive.process.agent import POLL_SECONDS, ProcessSpec
from megatron_alive.process.machine import Environment
from megatron_alive.process.placement import Placement
from megatron_alive.records.folder import RunFolder, by_step
from megatron_alive.rollout.command import server_python

# The stages that start processes. On Slurm, every node has agents waiting for each of them.
STAGES = COLLECTIVE, TINY_UPDATE, FIRST_STEPS, RESUMED_STEP = "collective", "tiny", "first", "resumed"
COLLECTIVE_SECONDS = 600
# Between nodes, InfiniBand and its peers give several times this many bytes a second, and TCP gives less.
SLOW_NETWORK = 5e9
SHOWN_VERSIONS = ("torch", "cuda", "nccl", "megatron-core", "transformer-engine", "transformers")
NETWORK_REMEDY = (
    "Set `interface` in the cluster file, and load the site's NCCL network plugin in its setup. With NCCL_DEBUG=INFO "
    "in its environment, logs/collective-0.log says which network NCCL chose."
)
# What to do about an exception in a stage, whose own message is printed too.
REMEDIES = {
    "versions": "Install the project on the nodes as docs/hardware.md says, and check rollout.python.",
    "collective": NETWORK_REMEDY,
}


@dataclass(frozen=True)
class Site:
    """The machines that the smoke test has."""

    placement: Callable[[str], Placement]  # of a stage's processes
    resources: list[Resources]  # of each machine
    needs: list[Needs]  # likewise; none for a local job, which asked for nothing
    gpus_per_machine: int
    environment: Environment  # for the collective, where no Slurm job has set one

    @property
    def gpus(self) -> int:
        return self.gpus_per_machine * len(self.resources)


def smoke_test(config: Config, site: Site) -> None:
    """Prints the verdict on the run with this config, and raises if that run would crash or learn nothing."""
    test, start = SmokeTest(config, site), time.monotonic()
    with Stop() as stop:
        test.run(stop)
        test.verdict.show()
        minutes = (time.monotonic() - start) / 60
        say(f"It took {minutes:.1f} minutes. For a bug report, attach {test.verdict.write(config)}.")
        test.delete_weights()
    if failed := test.verdict.failed:
        raise RunError(f"The smoke test failed at: {', '.join(failed)}.")
    say("The smoke test passed.")


class SmokeTest:
    def __init__(self, config: Config, site: Site) -> None:
        self._config = config
        self._site = site
        self._folder = RunFolder(config.run.dir)
        self._tiny_folder = self._folder.path / "tiny"
        self._first, self._resumed = rehearsals(config)
        # The stages find these out.
        self._gpu_bytes = 0
        self._kernels = ""
        self._save_seconds = 0.0
        self.verdict = Verdict()

    def run(self, stop: Stop) -> None:
        run_key()  # The processes inherit it.
        stages = {
            "nodes": self._nodes,
            "versions": self._versions,
            "collective": self._collective,
            "tiny update": self._tiny_update,
            "steps": self._steps,
            "save and resume": self._resume,
            "projected hours": self._hours,
        }
        seconds = self.verdict.facts["seconds"] = {}
        for point, stage in stages.items():
            say(f"Smoke test: {point}")
            start = time.monotonic()
            self.verdict.note(point, self._attempt(point, stage, stop))
            seconds[point] = time.monotonic() - start
            self.verdict.write(self._config)  # The job may be killed at any time.
            if self.verdict.failed:
                return

    def _attempt(self, point: str, stage: Callable[[], Check], stop: Stop) -> Check:
        try:
            stop.check()
            return stage()
        except Interrupted as interruption:
            return Check("FAILED", f"it was stopped: {interruption}", "If that was the time limit, raise smoke_time.")
        except Exception as error:
            is_ours = isinstance(error, UserError | RunError)
            print(printable(f"error: {error}" if is_ours else traceback.format_exc()), file=sys.stderr)
            self.verdict.facts["driver's traceback"] = outline(traceback.format_exc())
            remedy = f"The message above gives the cause. {REMEDIES.get(point, '')}"
            return Check("FAILED", f"it stopped with a {type(error).__name__}", remedy)

    def _nodes(self) -> Check:
        got, needs = self._site.resources, self._site.needs
        self.verdict.facts["nodes"] = [asdict(own) for own in got]
        found = f"{len(got)} node(s), with {' or '.join(dict.fromkeys(map(str, got)))}"
        if needs and (problem := shortfall(got, [own.least for own in needs])):
            return Check("FAILED", found, f"{problem} {REMEDY}")
        if needs and (problem := shortfall(got, [own.wanted for own in needs])):
            return Check("warning", found, f"{problem} {REMEDY}")
        return Check("ok", found)

    def _versions(self) -> Check:
        trainer = versions_in(sys.executable)
        sides = self.verdict.facts["versions"] = {"trainer": trainer}
        found = f"trainer: {_listed(trainer, SHOWN_VERSIONS)}"
        if not any(model.servers for model in run_models(self._config)):
            return Check("ok", found)
        python = server_python(self._config.rollout)
        servers = sides["servers"] = dict(trainer) if python == sys.executable else versions_in(python)
        if "vllm's nccl" in servers:
            servers["nccl"] = servers["vllm's nccl"]
        found += f"; servers: {_listed(servers, ('vllm', 'torch', 'cuda', 'nccl'))}"
        if "vllm" not in servers:
            return Check("FAILED", found, "The servers' Python has no vLLM. Set rollout.python to one that has.")
        shares_a_group = self._site.placement(FIRST_STEPS).sharing.transport == "nccl"
        if shares_a_group and servers.get("nccl") != trainer.get("nccl"):
            remedy = "NCCL refuses peers of another version. Set VLLM_NCCL_SO_PATH to the trainer's libnccl.so.2."
            return Check("FAILED", found, remedy)
        return Check("ok", found)

    def _collective(self) -> Check:
        result = self.verdict.facts["collective"] = self._time_all_reduce()
        self._gpu_bytes = result["gpu_bytes"]
        machines = len(self._site.resources)
        found = f"an all-reduce over {result['devices']} × {result['device']} on {machines} node(s)"
        if result["wrong_sums"]:
            return Check("FAILED", f"{found} gave wrong sums", "A GPU or a link is faulty. Tell the cluster's staff.")
        if result["devices"] == 1:
            return Check("ok", f"{found}, so nothing travels")
        found += f", at {result['bandwidth'] / 1e9:.2g} GB/s of bus bandwidth"
        if self._site.gpus and machines > 1 and result["bandwidth"] < SLOW_NETWORK:
            return Check("warning", found, f"That is as slow as TCP. {NETWORK_REMEDY}")
        return Check("ok", found)

    def _time_all_reduce(self) -> dict[str, Any]:
        site = self._site
        with Stop() as stop, ExitStack() as stack:
            agents = Agents(stack, site.placement(COLLECTIVE), self._folder, stop)
            result = agents.meeting / "collective.json"
            sizes = [str(len(site.resources)), str(site.gpus_per_machine)]
            spec = ProcessSpec([sys.executable, "-m", f"{__package__}.collective", str(result), *sizes])
            places = [site.environment | {"NODE_RANK": str(number)} for number in range(len(site.resources))]
            agents.start(COLLECTIVE, spec, places)
            deadline = time.monotonic() + COLLECTIVE_SECONDS
            while result not in agents.meeting.iterdir():
                agents.check()
                if time.monotonic() > deadline:
                    raise RunError(f"The nodes did not finish an all-reduce in {COLLECTIVE_SECONDS} s.")
                time.sleep(POLL_SECONDS)
            return dict(json.loads(result.read_bytes()))

    def _tiny_update(self) -> Check:
        from megatron_alive.launch.smoke.tiny_update import TOLERANCE, TinyUpdate  # Only this stage needs torch here.

        real_model = locate_model(self._config.model.path, ASSETS)
        self.verdict.facts["model"] = asdict(read_architecture(real_model))
        tiny = TinyUpdate(self._config, real_model, self._tiny_folder / "before")
        config, exported = tiny.config, self._tiny_folder / "after"
        model = replace(run_models(self._config)[0], config=config)
        inputs = ModelInputs(model, tiny.folder, read_architecture(tiny.folder))
        placement = self._site.placement(TINY_UPDATE)
        exported.mkdir(exist_ok=True)
        with Stop() as stop, ExitStack() as stack:
            ranks = stack.enter_context(
                running_ranks(inputs, placement, Agents(stack, placement, self._folder, stop), stop)
            )
            self._kernels = ranks.kernels
            self.verdict.note("kernels", Check("ok", f"trainer: {self._kernels}"))
            Actor(ranks, config.objective, config.optimizer, steps=1).train(tiny.samples, step=1)
            ranks.export(exported)

        errors = self.verdict.facts["tiny update"] = tiny.errors(exported)
        tolerance = TOLERANCE[config.model.dtype]
        wrong = [kind for kind, error in errors.items() if not error <= tolerance]
        worst = max(wrong or errors, key=errors.__getitem__)
        found = f"a relative error of {errors[worst]:.1e} against transformers in {worst}, of {tolerance:g} allowed"
        if wrong:
            remedy = "These kernels compute wrongly here. Try actor.compile=false, and then actor.kernels=torch."
            return Check("FAILED", found, remedy)
        return Check("ok", found)

    def _steps(self) -> Check:
        try:
            train_at(self._site.placement(FIRST_STEPS), self._first, is_rehearsal=True)
        finally:  # The steps before an error may explain it.
            self._judge_steps()
        if (log := self._folder.logs / "server-0.log").exists():
            self.verdict.note("kernels", Check("ok", f"trainer: {self._kernels}; servers: {server_kernels(log)}"))
        return self.verdict.checks["steps"]

    def _judge_steps(self) -> None:
        if self._folder.memory.exists():
            self.verdict.facts["memory"] = read_json(self._folder.memory) | {
                "setup": None
            }  # That has the model's path.
        if metrics := self._folder.read_metrics():
            for point, check in judge_steps(self._config, metrics, self._gpu_bytes, self._folder.memory.exists()):
                self.verdict.note(point, check)

    def _resume(self) -> Check:
        before = self._folder.read_metrics()
        train_at(self._site.placement(RESUMED_STEP), self._resumed, is_rehearsal=True)
        self._judge_steps()
        if self._folder.read_metrics()[: len(before)] != before:
            return Check("FAILED", "the second run began again", "The nodes must all see run.dir at the same path.")
        self._save_seconds = read_manifest(by_step(self._folder.checkpoints)[len(before)])["save_seconds"]
        found = f"saved step {len(before)} in {self._save_seconds:,.1f} s, and went on from it in new processes"
        self.delete_weights()
        needs = disk_needs(self._config, read_architecture(locate_model(self._config.model.path, ASSETS)))
        try:
            check_disk(self._folder, needs)
        except UserError as error:
            say(str(error))
            return Check("FAILED", f"{found}, but the whole run would not fit the disk", "See the message above.")
        return Check("ok", found)

    def _hours(self) -> Check:
        projection = project(self._config, self._resumed, self._folder.read_metrics(), self._save_seconds)
        self.verdict.facts["projection"] = asdict(projection) | {"hours": projection.hours, "gpus": self._site.gpus}
        basis = "It has every solution reviewed, and lengths that stay as they are. Queueing and starts are extra."
        return Check("ok", projection.describe(self._site.gpus), basis)

    def delete_weights(self) -> None:
        folder = self._folder
        models = [folder.of_model(model.name) for model in run_models(self._config)]
        exports = [weights for own in models for weights in (own.export, own.adapter)]
        for weights in (self._tiny_folder, folder.checkpoints, folder.best, folder.path / START, *exports):
            shutil.rmtree(weights, ignore_errors=True)


def _listed(versions: dict[str, str], names: tuple[str, ...]) -> str:
    return ", ".join(f"{name} {versions[name]}" for name in names if name in versions)
