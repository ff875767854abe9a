"""The cores and memory that a job asks for, and what it does when it gets fewer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.base.errors import UserError
from megatron_alive.launch import apptainer, job
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.resources import Resources, largest_node, measured_resources, resource_options
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.estimate import make_plan


def submission(recipe="qwen3-30b-a3b-base", *settings, **cluster):
    return Submission(load_config(recipe, *settings), Cluster(account="a", **cluster), smoke=False)


@pytest.mark.parametrize(
    ("recipe", "cores"), [("qwen3-30b-a3b-base", "32"), ("qwen3-30b-a3b-base-colocated", "32"), ("1x24gb", "8")]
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
def test_gpus_are_not_wasted_on_a_node_that_got_far_too_little(tmp_path, monkeypatch, capsys, cores, gigabytes, cause):
    monkeypatch.chdir(tmp_path)
    done = []
    for node in range(4):
        job._resources_file(node).write_text(json.dumps({"cores": 16, "memory": 10**12}))
    job._in_enough_room(submission(), done.append)
    assert "too few cores: it got 16, and needs 32" in capsys.readouterr().err

    job._resources_file(3).write_text(json.dumps({"cores": cores, "memory": gigabytes * 10**9}))
    with pytest.raises(UserError, match=f"{cause}.*exclusive"):
        job._in_enough_room(submission(), done.append)
    assert len(done) == 1


@pytest.mark.parametrize(("own", "expected"), [({}, "/.singularity.d/libs"), ({"TRITON_LIBCUDA_PATH": "/a"}, "/a")])
def test_under_apptainer_triton_finds_the_hosts_driver(own, expected):
    lines = apptainer.node_lines(Cluster(container_runtime="apptainer"))
    ask = "from triton.backends.nvidia.driver import libcuda_dirs; print(*libcuda_dirs())"
    script = "\n".join([*lines, f"exec {Path(sys.executable)} -c '{ask}'"])
    assert subprocess.check_output(["bash", "-c", script], env=os.environ | own, text=True).strip() == expected


def test_a_job_on_gpus_is_held_to_the_partitions_nodes_that_have_some(monkeypatch):
    listing = "batch* 256 4000000 (null)\nbatch* 64 500000 gpu:h100:8(S:0-1)\n"
    monkeypatch.setattr("megatron_alive.launch.resources.run_on_cluster", lambda *_: listing)
    assert largest_node(Cluster()) == Resources(64, 500_000 * 2**20)
