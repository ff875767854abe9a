"""`alive launch` without a cluster: its checks, its script, and NeMo-Run's local executor."""

import json
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_alive import load_config
from megatron_alive.corpus import index
from megatron_alive.corpus.source import Source
from megatron_alive.driver.preflight import preflight
from megatron_alive.launch import submission
from megatron_alive.launch.checks import checked_submission
from megatron_alive.launch.cluster import Cluster, parse_cluster
from megatron_alive.launch.jobs import Job
from megatron_alive.launch.staging import stage
from megatron_alive.launch.submission import Submission
from megatron_alive.plan.estimate import make_plan
from tests.support import reference
from tests.support.command import Command, babble, read_lines, run_command
from tests.support.configs import MOE

ROOT = Path(__file__).parents[2]
ODD = 'it\'s $(touch hacked) `a`; "b" /nemo_run *'
# It notes, in the rank's working directory, which file it was loaded from.
OWN_LOSS = """
from pathlib import Path

def loss(batch):
    Path("called").write_text(__file__)
    return -batch.advantages * batch.logprobs
"""


@pytest.fixture(autouse=True)
def private_folders(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("NEMORUN_HOME", str(tmp_path / "nemo"))
    monkeypatch.chdir(tmp_path)


def cluster(folder, **values):
    (folder / "cluster.yaml").write_text(json.dumps({"account": "a", "job_dir": str(folder / "nemo")} | values))
    return ["--cluster", folder / "cluster.yaml"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"partiton": "x"}, "Did you mean partition?"),
        ({"account": ""}, "account is not set"),
        ({"time": 14400}, "needs quotes"),
        ({"partition": "x\ntouch y"}, "partition is"),
        ({"job_dir": "/a b"}, "spaces"),
        ({"environment": {"A;B": "1"}}, "not a variable's name"),
        ({"environment": {"HF_TOKEN": "hunter2"}}, "Export it in your shell"),
        ({"environment": {"LD_LIBRARY_PATH": "/opt/lib:${LD_LIBRARY_PATH}"}}, "LD_LIBRARY_PATH"),
        ({"environment": {"PATH": "/opt/bin:$PATH"}}, "PATH"),
        ({"environment": {"HF_HOME": "/scratch/$USER/hf"}}, "HF_HOME"),
        ({"sbatch": {"nodes": "3"}}, "nodes"),
        ({"ssh": {"host": "127.0.0.1", "user": "me"}}, "must be an absolute path on the cluster"),
    ],
)
def test_mistakes_in_the_cluster_file_and_the_recipe_are_listed_before_submitting(alive, tiny, tmp_path, values, cause):
    status, _, errors = alive("launch", *babble(tmp_path, tiny("qwen3")), *cluster(tmp_path, **values), "run.step=1")
    assert status == 2
    assert cause in errors
    assert "Did you mean run.steps?" in errors
    assert "hunter2" not in errors


@pytest.mark.parametrize(
    ("settings", "gpus", "cause"),
    [
        (["rollout.quantization=fp8", "model.dtype=float32"], 8, "needs model.dtype=bfloat16"),
        (["rollout.speculative_tokens=3"], 0, "speculates only on a GPU"),
        (["rollout.arguments=[--kv-cache-dtype=fp8]", "objective.importance_weights=false"], 8, "correct for that"),
    ],
)
def test_servers_that_the_job_would_refuse_are_refused_before_it_queues(alive, tmp_path, settings, gpus, cause):
    command = "launch", "1x80gb", "data.path=corpus.jsonl", *cluster(tmp_path, gpus_per_node=gpus), "--dry-run"
    assert alive(*command)[0] == 0
    status, _, errors = alive(*command, *settings)
    assert status == 2 and cause in errors


def test_a_job_runs_its_copy_of_a_plugin_under_the_users_own_name(alive, tiny, tmp_path):
    settings = *babble(tmp_path, tiny("qwen3")), "selfplay.solver_reward=own.py:reward"
    assert "There is no file own.py" in alive("launch", *settings, *cluster(tmp_path), "--dry-run")[2]
    Path("own.py").write_text("def reward(solution): return 7")
    code = tmp_path / "code"
    code.mkdir()
    stage(Submission("training", load_config(*settings), Cluster(executor="local")), code)
    Path("own.py").unlink()
    assert any(b'"own.py:reward"' in file.read_bytes() for file in code.glob("*.json"))
    call = "from megatron_alive.base.plugins import load_plugin; print(load_plugin('own.py:reward')(None))"
    assert subprocess.check_output([sys.executable, "-c", call], cwd=code, text=True) == "7\n"


def test_no_job_is_submitted_that_could_not_be_found_again(alive, tiny, tmp_path):
    (tmp_path / "state").touch()
    status, _, errors = alive("launch", *babble(tmp_path, tiny("qwen3")), *cluster(tmp_path, executor="local"))
    assert status == 2 and "XDG_STATE_HOME" in errors
    assert not (tmp_path / "nemo").exists()


def test_a_local_cluster_file_names_the_settings_that_it_does_not_use(capsys):
    local = parse_cluster({"executor": "local", "container_image": "i", "ssh": {"host": "a"}, "setup": ["true"]})
    assert "these have no effect: container_image, ssh." in capsys.readouterr().err
    assert local == Cluster(executor="local", setup=("true",))


def test_a_launch_makes_its_plan_once(tmp_path, monkeypatch):
    plans = []
    monkeypatch.setattr(submission, "make_plan", lambda config: plans.append(config) or make_plan(config))
    checked = checked_submission("training", ["qwen3-30b-a3b-base"], Cluster(account="a"), dry_run=True)
    assert stage(checked, tmp_path)["sbatch"]["mem"] != "0" and len(plans) == 1


def test_a_folder_that_the_container_would_not_see_is_refused(alive, tiny, tmp_path):
    values = {"container_image": "i", "mounts": [f"{tmp_path.parent}:{tmp_path.parent}", "/shared:/elsewhere"]}
    settings = *babble(tmp_path, tiny("qwen3")), *cluster(tmp_path, **values), "run.dir=/shared/run"
    status, _, errors = alive("launch", *settings)
    assert (status, errors.count("the container will not see")) == (2, 1)
    assert "run.dir is '/shared/run'" in errors


def test_a_read_only_mount_serves_for_the_model_but_not_for_the_runs_folder(alive, tiny, tmp_path):
    values = {"container_image": "i", "mounts": [f"{tmp_path.parent}:{tmp_path.parent}:ro+rprivate"]}
    status, _, errors = alive("launch", *babble(tmp_path, tiny("qwen3")), *cluster(tmp_path, **values))
    assert (status, errors.count("error:")) == (2, 1)
    assert "run.dir" in errors and "its mount is read-only" in errors


@pytest.mark.parametrize("cache", ["", "/shared/cache"])
def test_over_ssh_a_container_needs_to_be_told_where_the_index_is(capsys, cache):
    remote = Cluster(account="a", container_image="i", mounts=("/shared",), ssh={"host": "login", "user": "me"})
    paths = "model.path=/shared/m", "data.path=/shared/c.jsonl", "run.dir=/shared/run", f"data.cache={cache}"
    checked_submission("training", paths, remote, dry_run=True)
    assert ("read the whole corpus again" in capsys.readouterr().err) == (not cache)


@pytest.mark.parametrize(("settings", "warns"), [((), False), (("parallel.expert=1", "parallel.data=1"), True)])
def test_a_layout_that_does_not_fit_is_named_before_it_is_queued(tmp_path, capsys, settings, warns):
    (tmp_path / "config.json").write_text(json.dumps(MOE))
    settings = "qwen3-30b-a3b-base-separate", f"model.path={tmp_path}", *settings
    checked_submission("training", settings, Cluster(account="a"), dry_run=True)
    assert ("does not fit the h100" in capsys.readouterr().err) == warns


def test_a_dry_run_checks_the_memory_of_a_shipped_model_without_a_network(capsys, monkeypatch):
    monkeypatch.setattr("megatron_alive.models.locate._download", lambda *_: pytest.fail("It asked the hub."))
    settings = "qwen3-30b-a3b-base-separate", "parallel.expert=1", "parallel.data=1"
    checked_submission("training", settings, Cluster(account="a"), dry_run=True)
    assert "does not fit the h100" in capsys.readouterr().err


@pytest.mark.parametrize("more", [[], ["--dry-run"]])
@pytest.mark.parametrize(("image", "runtime"), [("a.sqsh", "pyxis"), ("sandbox", "apptainer"), ("{}/a/b", "pyxis")])
def test_an_image_that_does_not_exist_is_refused(alive, tiny, tmp_path, image, runtime, more):
    values = {"container_image": image.format(tmp_path), "container_runtime": runtime, "mounts": ["/:/"]}
    status, _, errors = alive("launch", *babble(tmp_path, tiny("qwen3")), *cluster(tmp_path, **values), *more)
    assert status == 2 and "container_image is" in errors and "does not exist here" in errors


@pytest.mark.parametrize("sees_the_cache", [False, True])
def test_a_container_reads_the_index_that_prepare_made(alive, tiny, tmp_path, monkeypatch, sees_the_cache):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(index, "KEPT_FROM_BYTES", 0)
    (shared := tmp_path / "shared").mkdir()
    settings = [*babble(shared, tiny("qwen3")), f"run.dir={shared / 'run'}"]
    assert alive("prepare", *settings)[0] == 0
    mounts = map(str, (tmp_path if sees_the_cache else shared, tiny("qwen3")))
    config = checked_submission(
        "training", settings, Cluster(account="a", container_image="i", mounts=tuple(mounts))
    ).config
    assert (shared / "run" / "corpus").exists() != sees_the_cache

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "container"))
    monkeypatch.setattr(Source, "__iter__", lambda *_: pytest.fail("The job read the corpus again."))
    assert len(preflight(config).corpus.documents(0, 10)) == 10


@pytest.mark.parametrize(
    ("mounts", "added"), [((), ["/tmp:/tmp"]), (("/scratch:/tmp",), []), (("/:/:ro",), ["/tmp:/tmp"])]
)
def test_a_containers_compile_caches_lie_on_the_nodes_disk(tmp_path, mounts, added):
    described = Cluster(account="a", container_image="i", mounts=mounts)
    assert stage(Submission("training", load_config("quickstart"), described), tmp_path)["mounts"] == [*mounts, *added]


@pytest.mark.parametrize(
    ("settings", "servers", "gpus"),
    [
        ((), 8, 8),
        (("rollout.tensor=2",), 4, 8),
        (("qwen3-30b-a3b-base",), 2, 8),
        (("rollout.servers=2",), 2, 2),
        (("rollout.urls=[http://127.0.0.1:1]",), 1, 1),
    ],
)
def test_an_evaluation_fills_its_node_unless_asked_for_less(tmp_path, settings, servers, gpus):
    checked = checked_submission("evaluation", ["model.path=a/b", *settings], Cluster(account="a"), dry_run=True)
    staged = stage(checked, tmp_path)
    assert Submission.read(tmp_path).config.rollout.servers == servers
    assert (staged["nodes"], staged["gpus_per_node"]) == (1, gpus)


def test_a_job_is_cancelled_even_if_slurm_does_not_say_its_state(alive, tmp_path, monkeypatch):
    for name, script in {"squeue": "echo Socket timed out >&2; exit 1", "scancel": "echo $1 > cancelled"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    Job("77", str(tmp_path), str(tmp_path), "slurm", {"host": ""}).remember()
    assert "UNKNOWN, since Slurm did not answer: Socket timed out" in alive("cancel")[1]
    assert (tmp_path / "cancelled").read_text() == "77\n"


@pytest.mark.slow
def test_a_dry_run_prints_a_script_in_which_odd_values_stay_text(alive, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ALIVE_KEY", "a secret of this shell")
    values = {
        "environment": {"Odd": ODD},
        "container_image": "/my images/a.sqsh",
        "mounts": ["/a b:/a b"],
        "sbatch": {"qos": "x y"},
    }
    settings = "qwen3-30b-a3b-base", f"model.path={tiny('qwen3_moe', max_position_embeddings=9000)}", f"run.dir=/{ODD}"
    status, script, errors = alive("launch", *settings, *cluster(tmp_path, **values), "--dry-run")
    assert status == 0, errors
    lines = script.splitlines()
    assert {"#SBATCH --nodes=4", "#SBATCH --gpus-per-node=8", "#SBATCH --qos='x y'", "#SBATCH --signal=TERM@300"} <= {
        *lines
    }
    srun = shlex.split(next(line for line in lines if line.startswith("srun")))
    assert "/my images/a.sqsh" in srun
    assert srun[srun.index("--container-mounts") + 1].startswith("/a b:/a b,")
    assert "a secret" not in script
    assert {"#SBATCH --requeue", "#SBATCH --cpus-per-task=32", "export SRUN_CPUS_PER_TASK=32"} <= {*lines}
    assert "# Node 4: 8 rank(s) and 2 server(s) of TP 4" in script and "GPU-hours on 32 GPU(s)" in script
    assert "does not exist here" in errors
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assignments = "\n".join(line for line in lines if line.startswith(("export Odd=", "run_dir=")))
    echoed = subprocess.check_output(["bash", "-c", assignments + '\necho "$Odd"; echo "$run_dir"'], text=True)
    assert echoed.splitlines() == [ODD, f"/{ODD}"]
    assert not list(tmp_path.glob("nemo/experiments/*/*"))


@pytest.fixture
def recorded(tiny, tmp_path):
    reference.write_steps(tmp_path / "recorded", [reference.make_samples(0, documents=1)] * 500)
    return f"model.path={tiny('qwen3')}", "model.dtype=float32", "run.replay=recorded"


@pytest.mark.slow
def test_a_local_job_has_status_logs_and_a_copy_of_the_users_loss_and_saves_when_cancelled(alive, recorded, tmp_path):
    Path("own.py").write_text(OWN_LOSS)
    run = tmp_path / "a run"
    local = cluster(tmp_path, executor="local", setup=["cd /", "sleep 1", "export FROM_SETUP=$PWD"])
    with Command(tmp_path, "launch", *recorded, "objective.loss=own.py:loss", f"run.dir={run}", *local) as command:
        command.until(lambda: len(read_lines(run / "metrics.jsonl")) > 2)
        assert {process.environ()["FROM_SETUP"] for process in command.processes("-u")} == {"/"}
        assert "RUNNING" in alive("status", run)[1]
        assert alive("cancel")[0] == 0
        assert "The same command resumes" in command.finish(128 + signal.SIGTERM)
    steps = len(read_lines(run / "metrics.jsonl"))
    assert f"ENDED with status 143\n{run}: step {steps}, checkpoint step_{steps:06}" in alive("status")[1]
    assert "step 2/500" in alive("logs")[1]
    (called,) = tmp_path.glob("nemo/**/code/called")
    assert Path(called.read_text()).parent == called.parent.resolve()


@pytest.mark.slow
def test_the_laptop_example(recorded, tmp_path):
    run_command(tmp_path, "nemo-run", ROOT / "examples" / "nemo_run_laptop.py", *recorded, "run.steps=1")
    assert (tmp_path / "runs/laptop/hf/model.safetensors").exists()
