"""The plan's host memory, against the peak of real ranks. Without a GPU they also hold there what a GPU would."""

import pytest
import torch

from megatron_alive.models.architecture import read_architecture
from megatron_alive.plan.memory import parameter_counts
from tests.actor.test_saving import LARGER
from tests.plan.conftest import planned_rank
from tests.support import reference
from tests.support.command import descendants
from tests.support.memory import added_by_this, peak_bytes
from tests.support.ranks import GPUS, actor_config, export, layout, ranks, train_steps
from tools.bench import ours

pytestmark = pytest.mark.skipif(GPUS, reason="CUDA's own share of the host is not planned")


@pytest.mark.slow
def test_ranks_that_load_save_resume_and_export_peak_near_the_plan(tiny, tmp_path):
    model, settings = tiny("qwen3_moe", dtype=torch.bfloat16, **LARGER), layout(data=2, expert=2)
    planned = planned_rank(ours.trainer_config(model, *settings), model)
    with ours.trainer(model, *settings) as actor:  # by torchrun, since a forked rank shares most of Python
        actor.ranks.save(tmp_path, True)
        actor.ranks.load(tmp_path, 1)
        export(actor, tmp_path / "hf")
        peaks = [peak_bytes(rank.pid) for rank in descendants("-u", "megatron_alive.actor")]
    assert len(peaks) == 2
    on_the_host = max(peaks) - planned.weights - planned.gradients - planned.optimizer
    assert 0.7 * planned.host < on_the_host < planned.host


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "is_skipped"), [("objective.solver_kl=0.1", True), ("optimizer.offload=true", False)]
)
def test_what_a_setting_adds_to_the_host(tiny, tmp_path, setting, is_skipped):
    model = tiny("qwen3_moe", **LARGER | {"vocab_size": 2000})
    samples = reference.make_samples(0, documents=1, tasks=1)
    if is_skipped:  # After an update gloo copies the weights to gather them, which would hide the KL pass's own copy.
        samples[0]["advantage"] = 1e38
    recorded = reference.write_steps(tmp_path, [samples])

    def planned_and_found(*settings):
        config = actor_config(model, *settings)
        planned = planned_rank(config, model)
        with ranks(config, simulated_gpu=True) as actor, added_by_this(actor.pids):
            (metrics,) = train_steps(actor, recorded, [1])
            assert metrics["skipped_updates"] == is_skipped
            return planned.host, peak_bytes(actor.pids[0]) - planned.weights - planned.gradients - planned.optimizer

    (plain_plan, plain), (plan, found) = planned_and_found(), planned_and_found(setting)
    if "offload" in setting:  # The stand-in for pinned memory gives Megatron's first copy back, unlike the real one.
        plan -= 4 * parameter_counts(read_architecture(model)).total
    assert found - plain == pytest.approx(plan - plain_plan, rel=0.15)
