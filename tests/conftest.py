import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import pytest

with suppress(ModuleNotFoundError):  # `make test-gpu` does without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
    settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


LONGEST_FILES = ("test_model_recipes.py", "test_slurm.py", "test_live.py", "test_tutorial.py", "test_quickstart.py")


def pytest_collection_modifyitems(items):
    """Starts the longest files first, so that the workers end together."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model, which tests must not change."""
    from tests.support.models import save_model

    folders = {}

    def folder(family, **options):
        key = family, repr(options)
        if key not in folders:
            folders[key] = save_model(tmp_path_factory.mktemp(family), family, **options)
        return folders[key]

    return folder


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the folder of real corpora and model configs is not beside this checkout")
    return folder


@pytest.fixture(params=[False, True], ids=["native", "simulated-gpu"])
def simulated_gpu(request):
    """Runs a test twice: on this machine's own device, and with the ranks taking the GPU's branches on the CPU."""
    return request.param


@pytest.fixture
def alive(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, and gives its status, output and errors. It never writes into the checkout."""
    from megatron_alive.cli import main

    if Path.cwd() == Path(__file__).parents[1]:
        monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def replay(alive, monkeypatch, tmp_path, tiny):
    """`alive train` on six recorded steps, into `run` in the test's folder, with forked ranks."""
    from megatron_alive.process.placement import local_placement as real_placement
    from tests.support import ranks, reference

    def local_placement(config, gpus):
        ranks.skip_without_gpus_for(config)
        return real_placement(config, gpus)

    ranks.fork_the_drivers_ranks(monkeypatch, lambda: train.simulated_gpu)
    monkeypatch.setattr("megatron_alive.driver.train.local_placement", local_placement)
    monkeypatch.chdir(tmp_path)
    reference.write_steps(tmp_path / "recorded", [reference.make_samples(seed, documents=2) for seed in range(6)])
    settings = ["run.replay=recorded", "run.dir=run", "model.dtype=float32", "optimizer.lr=1e-3", "checkpoint.every=2"]
    if not find_spec("tensorboard"):  # `make test-gpu` does without it.
        settings.append("run.tensorboard=false")

    def train(*more, status=0, simulated_gpu=False):
        train.simulated_gpu = simulated_gpu
        found, output, errors = alive("train", f"model.path={tiny('qwen3_moe')}", *settings, *more)
        assert found == status, errors
        return output + errors

    train.simulated_gpu = False
    return train


@pytest.fixture(scope="session", autouse=True)
def servers_without_coverage():
    """None of the measured modules needs a server to be covered, and tracing one doubles its start."""
    from megatron_alive.rollout.command import QUIET

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setitem(QUIET, "COVERAGE_PROCESS_CONFIG", "")
        yield
