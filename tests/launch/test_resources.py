"""The cores and memory that a job asks for, and what it does when it gets fewer."""

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.launch import job
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.resources import (
    Resources,
    find_shortfall,
    largest_node,
    measured_resources,
    resource_options,
)
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.estimate import make_plan


def submission(recipe="qwen3-30b-a3b-base", *settings, **cluster):
    return Submission("training", load_config(recipe, *settings), Cluster(account="a", **cluster))


@pytest.mark.parametrize(
    ("recipe", "cores"), [("qwen3-30b-a3b-base", "32"), ("qwen3-30b-a3b-base-colocated", "32"), ("1x24gb", "4")]
)
def test_a_job_asks_for_cores_and_for_more_memory_than_the_plan_counts(recipe, cores):
    own = submission(recipe, "optimizer.offload=false")
    options = resource_options(own, None)
    assert options["cpus-per-task"] == cores
    assert int(options["mem"].removesuffix("M")) * 2**20 / make_plan(own.config).node_host_bytes > 1.2


def test_an_optimizer_on_the_host_gets_more_of_both():
    on_gpu, offloaded = (
        resource_options(submission("qwen3-30b-a3b-base", f"optimizer.offload={on}"), None) for on in (False, True)
    )
    assert offloaded["cpus-per-task"] == "64"
    assert int(offloaded["mem"][:-1]) > int(on_gpu["mem"][:-1]) + 200_000


@pytest.mark.parametrize(
    ("sbatch", "asked"),
    [
        ({"exclusive": True, "mem": "0"}, set()),
        ({"exclusive": True}, {"mem"}),
        ({"exclusive": "user", "mem_per_cpu": "8G"}, {"cpus-per-task"}),
        ({"cpus-per-gpu": "12", "mem": False}, set()),
    ],
)
def test_what_the_cluster_file_settles_is_not_asked_for_again(sbatch, asked):
    assert resource_options(submission(sbatch=sbatch), None).keys() == asked


def test_a_gpu_gets_room_for_its_libraries_and_a_whole_node_all_its_memory():
    assert int(resource_options(submission("qwen3-30b-a3b-base-80gb"), None)["mem"][:-1]) > 8 * 20_000
    assert resource_options(submission(sbatch={"exclusive": True}), None) == {"mem": "0"}


def test_all_memory_is_asked_for_where_the_models_size_is_unknown():
    assert resource_options(submission("qwen3-30b-a3b-base", "model.path=/on/the/cluster"), None)["mem"] == "0"


@pytest.mark.parametrize(
    ("variables", "megabytes"), [({"MEM_PER_NODE": "3000"}, 3000), ({"MEM_PER_CPU": "2000"}, 2000)]
)
def test_a_job_has_no_more_than_slurm_gave_it(monkeypatch, variables, megabytes):
    for name, value in (variables | {"CPUS_ON_NODE": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert measured_resources() == Resources(1, megabytes * 2**20)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "cause"), [(1, 1000, "Node 4 has too few cores"), (64, 4, "Node 4 has too little memory")]
)
def test_gpus_are_not_wasted_on_a_node_that_got_far_too_little(monkeypatch, capsys, cores, gigabytes, cause):
    done, own, got = [], submission(), [Resources(16, 10**12)] * 4
    monkeypatch.setattr(job, "train", lambda *given: done.append(given))
    job._work(own, own.placement, got, find_shortfall(own, got))
    assert "too few cores: it got 16, and needs 32" in capsys.readouterr().err

    got[3] = Resources(cores, gigabytes * 10**9)
    with pytest.raises(UserError, match=f"{cause}.*exclusive"):
        job._work(own, own.placement, got, find_shortfall(own, got))
    assert len(done) == 1


def test_a_job_on_gpus_is_held_to_the_default_partitions_nodes_that_have_some(tmp_path, monkeypatch):
    listing = "batch* 256 4000000 (null)\nbatch* 64 500000 gpu:h100:8(S:0-1)\nother 96 900000 gpu:h200:8"
    (tmp_path / "sinfo").write_text(f"#!/bin/sh\necho '{listing}'\n")
    (tmp_path / "sinfo").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert largest_node(Cluster()) == Resources(64, 500_000 * 2**20)
