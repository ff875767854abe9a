"""The commands of docs/tutorial.md, in one shell, on the real SmolLM2."""

import os
import re
import shutil
from pathlib import Path

import pytest

from tests.support.command import ALIVE, free_port, read_lines, run_command
from tests.support.models import load_model

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.extended
def test_the_tutorial(tmp_path):
    port = str(free_port())  # the only thing that differs from the page
    script = "\n".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()))
    recipe = shutil.copytree(ROOT / "examples/tutorial", tmp_path / "examples/tutorial") / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("8000", port))
    path = {"PATH": f"{ALIVE.parent}:{os.environ['PATH']}"}
    output = run_command(tmp_path, "-ec", script.replace("8000", port), program="bash", environment=path)

    documents = output.partition("Playing with")[0]
    assert all(words in documents for words in ("gather nectar", "crabs", "yeast", "ice float", "forms clouds"))
    assert "Weather" not in documents
    assert output.count("=== Rates") == 3 and "Copy one noun" in output and "reward/solver/first_letter" in output
    assert "optimizer.lr was 2e-06, and is now 1e-05" in output
    parent, branch = (read_lines(tmp_path / "runs" / name / "metrics.jsonl") for name in ("tutorial", "faster"))
    assert branch[0] == parent[0] and [line["lr"] for line in branch] == [2e-6, 1e-5]
    page = (tmp_path / "compared.html").read_text()
    assert "first_letter" in page and "optimizer.lr" in page and (tmp_path / "preview.html").exists()
    assert load_model(tmp_path / "my-model").num_parameters() == 134_515_008
