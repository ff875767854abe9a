"""The time from `alive train equations` to its server's first generation request, against an earlier commit's."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from megatron_alive import load_config
from megatron_alive.models.locate import locate_model
from tools.bench import first_request
from tools.bench.figures import REPEATS, Figure, ratios, spread

EARLIER = "b8d42ee"
ROOT = Path(__file__).parents[2]
PATIENCE_SECONDS = 600
# The earlier commit did not install this package, and its Megatron would spend seconds on importing it.
WITHOUT_LATER_PACKAGES = "import sys\nsys.modules['fla'] = None\n"


@dataclass(frozen=True)
class Start:
    seconds: float
    cpu_seconds: float  # of all its processes


def export(commit: str, folder: Path) -> Path:
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit, "megatron_alive", "conf"], capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f"This measure needs the commit {commit}, and {ROOT} lacks it. Run it in a clone with the whole history, "
            "or fetch that with `git fetch --unshallow`."
        )
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def earlier_recipe(file: Path) -> Path:
    """Writes `equations` for the earlier commit, which lacks the recipe, its corpus and some of its settings."""
    ours = yaml.safe_load((ROOT / "conf/equations.yaml").read_text())
    recipe = {section: ours[section] for section in ("model", "data", "selfplay", "eval", "prompts")}
    recipe["data"]["path"] = str(ROOT / "megatron_alive/corpus/equations.jsonl")
    recipe["rollout"] = {"cpu_cache_gb": ours["rollout"]["cpu_cache_gb"]}
    recipe["run"] = {"tensorboard": False}
    file.write_text(yaml.safe_dump(recipe))
    return file


def start(tree: Path, settings: Sequence[str], folder: Path) -> Start:
    """Trains with the package in `tree` until the first request, and then ends all its processes."""
    folder.mkdir()
    shutil.copy(first_request.__file__, folder)
    note, log = folder / "request.json", folder / "output.txt"
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{folder}", first_request.NOTE_VARIABLE: str(note)}
    command = [sys.executable, "-m", "megatron_alive.cli", "train", *settings, f"run.dir={folder / 'run'}"]
    command.append('rollout.arguments=["--middleware", "first_request.Noting"]')
    with log.open("w") as output:
        began = time.monotonic()
        driver = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
    try:
        while not note.exists():
            if driver.poll() is not None or time.monotonic() > began + PATIENCE_SECONDS:
                raise SystemExit(f"The run of {tree} sent no request:\n{log.read_text()}")
            time.sleep(0.05)
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in [driver, *driver.children(recursive=True)])
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = [driver, *driver.children(recursive=True)]
            driver.kill()  # Its agents end the rest.
            psutil.wait_procs(processes, timeout=PATIENCE_SECONDS)
    request = json.loads(note.read_text())
    if not Path(request["package"]).is_relative_to(tree):
        raise SystemExit(f"The server ran {request['package']}, and not the package in {tree}.")
    shutil.rmtree(folder)
    return Start(request["arrived"] - began, cpu_seconds)


def measure(scratch: Path) -> Iterator[Figure]:
    """Both trees have their bytecode, and share all other caches. Ours starts first, and so pays for a cold one."""
    earlier_tree, recipe = export(EARLIER, scratch / "earlier"), earlier_recipe(scratch / "equations.yaml")
    (earlier_tree / "sitecustomize.py").write_text(WITHOUT_LATER_PACKAGES)
    locate_model(load_config("equations").model.path)
    for tree in (ROOT, earlier_tree):
        compileall.compile_dir(tree / "megatron_alive", quiet=1)
    ours, earlier = [], []
    for _ in range(REPEATS):
        ours.append(start(ROOT, ["equations"], scratch / "start"))
        earlier.append(start(earlier_tree, [str(recipe)], scratch / "start"))

    def described(starts: Sequence[Start]) -> str:
        return f"{spread([one.seconds for one in starts])}, with {spread([one.cpu_seconds for one in starts])} of CPU"

    yield Figure(
        f"From the command to the first request of `equations`, over {EARLIER}'s time",
        ratios([one.seconds for one in ours], [one.seconds for one in earlier]),
        "{:.2f}",
        at_most=0.6,
        details=f"ours {described(ours)}; {EARLIER} {described(earlier)}",
    )
