import json

import pytest

from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan.memory import fixed_recomputation, rank_memory
from megatron_alive.plan.run import trainer_setup
from tests.support.configs import MOE

# Gives `qwen3-4b` eight GPUs that train and eight others that generate.
APART = "rollout.colocate=false", "parallel.data=8", "rollout.tensor=1"


def planned_rank(config, model, stage=0):
    trainer = trainer_setup(config, read_architecture(model))
    return rank_memory(trainer, stage, fixed_recomputation(trainer)[stage])


@pytest.fixture
def plan(alive, tmp_path):
    def run(*settings, model=MOE, status=0):
        (tmp_path / "config.json").write_text(json.dumps(model))
        found, output, errors = alive("plan", *settings, f"model.path={tmp_path}")
        assert found == status, errors
        return json.loads(output) if "--json" in settings else output + errors

    return run
