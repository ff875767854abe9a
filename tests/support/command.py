"""The real command in a process of its own, and the settings of a live run that a random model can play."""

import json
import os
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil

ALIVE = Path(sys.executable).with_name("alive")
PATIENCE_SECONDS = 600

# A random model names letters at random: a to d are words of every document, and digits serve as scores.
BABBLE = {
    "model": {"dtype": "float32"},
    "selfplay": {"documents_per_step": 4, "tasks_per_document": 4, "solutions_per_task": 4, "mask": "_"}
    | {"reviews": "all"},  # Its reviewer would earn no trust, and FCP would never train.
    "objective": {"algorithm": "gspo", "updates_per_step": 2},
    "optimizer": {"lr": 1e-3},
    "data": {"max_tokens": 32},
    "rollout": {"cpu_cache_gb": 1, "bucket_mb": 0.1},
    "prompts": {
        "constructor": {"template": "Pick: {document}", "pattern": "([a-dA-D])", "max_tokens": 32},
        "solver": {"template": "Fill: {query}", "pattern": "([a-dA-D])", "max_tokens": 32},
        "reviewer": {"template": "{solution} or {target}?", "pattern": "([01])", "max_tokens": 48},
        "fcp": {"template": "Fill: {query} {critique}"},
    },
}


def babble(folder, model):
    """Writes that recipe and its corpus of ten documents, and returns the arguments for them."""
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": f"a b c d {n * 3}"}) + "\n" for n in "efghijklmn"))
    (folder / "babble.yaml").write_text(json.dumps(BABBLE))
    return [str(folder / "babble.yaml"), f"model.path={model}", f"data.path={folder / 'corpus.jsonl'}"]


def read_lines(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def wait_for(condition, check=lambda: None, interval=0.05):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        check()
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(interval)
    return result


class Command:
    """Everything that it starts inherits a mark, by which it is found again.

    Without SPT_NOENV, vLLM would overwrite it when it renames its engine.
    """

    def __init__(self, folder, *arguments, program=ALIVE, environment=None):
        self._mark = uuid.uuid4().hex
        self._log = folder / f"output-{self._mark}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [program, *map(str, arguments)],
                cwd=folder,
                env=os.environ | (environment or {}) | {"TEST_MARK": self._mark, "SPT_NOENV": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def processes(self, *words):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark and set(words) <= set(process.cmdline()):
                    found.append(process)
        return found

    def until(self, condition, interval=0.05):
        def check():
            assert self.process.poll() is None, self.output

        return wait_for(condition, check, interval)

    def finish(self, status=0, patience=PATIENCE_SECONDS):
        assert self.process.wait(patience) == status, self.output
        wait_for(lambda: not self.processes())
        return self.output


def descendants(*words):
    """Those of this process that have these words in their command lines. Others may end meanwhile, or be zombies."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if set(words) <= set(process.cmdline()):
                found.append(process)
    return found


def run_command(folder, *arguments, status=0, patience=PATIENCE_SECONDS, **options):
    with Command(folder, *arguments, **options) as command:
        return command.finish(status, patience)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
