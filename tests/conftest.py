import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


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


@pytest.fixture
def alive(capsys):
    """Runs the command in this process, and gives its status, output and errors."""
    from megatron_alive.cli import main

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run
