"""Executes the Dockerfile's lines and the set-up script, in scratch environments.

No container engine is used. A virtual environment stands in for NVIDIA's image, with the simulated GPU's kernels under
Transformer Engine's Python. FlashInfer's own package index is never asked, and Transformer Engine is not compiled.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.programs import install_programs
from tests.support.ranks import TRANSFORMER_ENGINE

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
NCCL = Path(sysconfig.get_path("platlib")) / "nvidia/nccl/lib/libnccl.so.2"
BOTH_SIDES_WORK = ["The trainer's imports work.", "The server's imports work."]
# Run as a module, the import check gets the simulated GPU's Transformer Engine and Apex.
ON_THE_SIMULATED_GPU = f"""
import runpy, sys
sys.path.append({str(ROOT)!r})
import tests.support.gpu.preloaded
sys.path.remove({str(ROOT)!r})
sys.argv = sys.argv[2:]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


def pins(lock):
    return dict(line.split("==") for line in (ROOT / lock).read_text().split())


LOCK, GPU_LOCK = pins("requirements.lock"), pins("requirements-gpu.lock")


def packages_of(environment):
    return environment / "lib/python3.12/site-packages"


def installed(environment):
    return {canonicalize_name(found.name): found.version for found in distributions(path=[packages_of(environment)])}


def write_program(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{lines}\n")
    path.chmod(0o755)
    return path


def copy_checkout(target):
    shutil.copytree(ROOT, target, ignore=shutil.ignore_patterns(*(ROOT / ".dockerignore").read_text().split()))
    return target


def dockerfile():
    """Returns its instructions, each with the rest of its line."""
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    return [tuple(line.split(" ", 1)) for line in lines if line and not line.startswith("#")]


@dataclass
class Machine:
    """A shell whose `uv` leaves out what takes another index or a compiler, and notes that it did."""

    folder: Path
    variables: dict

    @classmethod
    def create(cls, folder):
        write_program(
            folder / "bin/uv",
            f"""case "$*" in
            *--index-url*) echo "$*" >> {folder}/downloads; exit "${{DOWNLOAD_STATUS:-0}}" ;;
            *--no-build-isolation*) echo transformer-engine-torch | {UV} "$@" --excludes - ;;
            *) exec {UV} "$@" ;;
            esac""",
        )
        variables = {name: value for name, value in os.environ.items() if name != "ALIVE_VLLM_PYTHON"}
        variables |= {"PATH": f"{folder}/bin:{os.defpath}", "UV_COMPILE_BYTECODE": "0"}
        variables |= dict.fromkeys(("TMPDIR", "FLASHINFER_WORKSPACE_BASE", "VLLM_CACHE_ROOT"), str(folder))
        return cls(folder, variables)

    def run(self, line, cwd, succeeds=True, **variables):
        result = subprocess.run(
            ["sh", "-c", line],
            cwd=cwd,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode == 0) == succeeds, result.stdout[-5000:]
        return result.stdout

    def give_trainer(self, python):
        simulated = f'exec {python} -c {shlex.quote(ON_THE_SIMULATED_GPU)} "$@"'
        write_program(self.folder / "bin/python", f'[ "$2" = tools.check_imports ] && {simulated}\nexec {python} "$@"')

    def downloads(self):
        """Returns the environment and the package of each download from FlashInfer's index."""
        return re.findall(r"--python (\S+)/bin/python.* ([\w-]+)==", (self.folder / "downloads").read_text())


def verdicts(output):
    return [line for line in output.splitlines() if line.endswith("imports work.")]


def import_check():
    instruction, line = dockerfile()[-1]
    assert instruction == "RUN"
    return line


@pytest.mark.slow
def test_the_images_last_step_imports_both_sides(tmp_path):
    machine = Machine.create(tmp_path)
    machine.give_trainer(sys.executable)
    assert verdicts(machine.run(import_check(), ROOT)) == BOTH_SIDES_WORK


@pytest.mark.slow
def test_the_images_last_step_fails_without_transformer_engine(tmp_path):
    machine = Machine.create(tmp_path)
    (tmp_path / "transformer_engine.py").write_text("raise OSError('undefined symbol: cublasLtMissing')")
    write_program(tmp_path / "bin/python", f'exec {sys.executable} "$@"')
    output = machine.run(import_check(), ROOT, succeeds=False, PYTHONPATH=str(tmp_path))
    assert "The trainer cannot import transformer_engine.pytorch: undefined symbol: cublasLtMissing" in output


def test_the_dockerfile_has_only_what_the_tests_execute():
    """A line of another kind would be left out of `build_image`, which runs every COPY, ENV and RUN."""
    instructions = dockerfile()
    assert {instruction for instruction, _ in instructions} <= {"ARG", "FROM", "ENV", "WORKDIR", "COPY", "RUN"}
    for instruction, rest in instructions:
        if instruction == "RUN":
            assert re.fullmatch(r"bash tools/build_image\.sh \w+( /opt/\w+)?", rest)
        elif instruction == "COPY":
            assert all((ROOT / source).exists() for source in rest.split()[:-1])


def test_the_locks_satisfy_pyproject_and_differ_only_in_cublas():
    """An installation takes its versions from the locks, so a dependency without `make lock` would be missed."""
    pyproject = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = pyproject["project"]["optional-dependencies"].values()
    wanted = [*pyproject["project"]["dependencies"], *(line for extra in extras for line in extra)]
    for lock, lines in ((LOCK, wanted), (GPU_LOCK, pyproject["dependency-groups"]["gpu"])):
        for requirement in map(Requirement, lines):
            assert lock[canonicalize_name(requirement.name)] in requirement.specifier
    assert LOCK.keys() & GPU_LOCK.keys() == {"nvidia-cublas"}


IMAGE_PACKAGES = "/usr/local/lib/python3.12/dist-packages"
IMAGE_TORCH = f"{IMAGE_PACKAGES}/torch/lib:{IMAGE_PACKAGES}/torch_tensorrt/lib"
DRIVERS = "/usr/local/cuda/compat/lib:/usr/local/nvidia/lib64:/.singularity.d/libs"
PLUGINS = "/opt/cray/libfabric/lib64:/usr/local/gib/lib64:/opt/hpcx/nccl_rdma_sharp_plugin/lib:/shared/my libs/*"


@pytest.mark.parametrize(
    ("given", "kept"),
    [(f"{PLUGINS}:{IMAGE_TORCH}:{DRIVERS}", f"{PLUGINS}:{DRIVERS}"), (IMAGE_TORCH, ""), (None, "")],
    ids=["a site's folders", "only the image's", "unset"],
)
def test_the_servers_python_drops_only_the_images_own_libraries(tmp_path, given, kept):
    wrapper = tmp_path / "bin/vllm-python"
    wrapper.parent.mkdir()
    shutil.copy(ROOT / "tools/vllm_python.sh", wrapper)
    (tmp_path / "bin/python").symlink_to(sys.executable)
    (tmp_path / "image-packages.txt").write_text(f"{IMAGE_PACKAGES}\n")
    program = "import json, os, sys; print(json.dumps([os.environ['LD_LIBRARY_PATH'], *sys.argv[1:]]))"
    variables = {"LD_LIBRARY_PATH": given} if given else {}
    output = subprocess.check_output([wrapper, "-c", program, "a: *", ""], env={"PATH": os.defpath} | variables)
    assert json.loads(output) == [kept, "a: *", ""]


def test_every_shell_file_passes_shellcheck():
    install_programs({"shellcheck": "shellcheck"})
    listed = subprocess.check_output(
        ["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True
    )
    files = [ROOT / name for name in listed.splitlines() if (ROOT / name).is_file()]
    scripts = [file for file in files if file.suffix == ".sh" or re.match(rb"#!.*\b(ba)?sh\n", file.read_bytes())]
    assert ROOT / "megatron_alive/launch/shell/setup.sh" in scripts
    subprocess.run(["shellcheck", *scripts], check=True)


def make_base_image(machine, base):
    """Like NVIDIA's: its torch and Triton are in no index, CUDA is not pip's, and it holds a package back."""
    constraints = machine.folder / "constraints.txt"
    constraints.write_text("tqdm==4.66.5\n")
    machine.run(f"uv venv --seed --python {sys.executable} {base}", machine.folder)
    machine.run(f"uv pip install --python {base} -c {ROOT}/requirements.lock torch einops", machine.folder)
    machine.run(f"uv pip install --python {base} -r {constraints}", machine.folder)
    packages = packages_of(base)
    for record in [*packages.glob("nvidia_*.dist-info"), *packages.glob("cuda_toolkit-*.dist-info")]:
        shutil.rmtree(record)
    for name in ("torch", "triton"):
        version = f"{LOCK[name]}a0+nv"
        record = (packages / f"{name}-{LOCK[name]}.dist-info").rename(packages / f"{name}-{version}.dist-info")
        (record / "METADATA").unlink()  # It is a hard link into uv's cache.
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (base / TRANSFORMER_ENGINE.name).symlink_to(TRANSFORMER_ENGINE)

    system_libraries = machine.folder / "lib"
    system_libraries.mkdir()
    (system_libraries / NCCL.name).symlink_to(NCCL)
    machine.give_trainer(base / "bin/python")
    machine.variables |= dict.fromkeys(("PIP_CONSTRAINT", "UV_CONSTRAINT"), str(constraints))
    machine.variables["LD_LIBRARY_PATH"] = f"{packages}/torch/lib:{system_libraries}"


def build_image(machine, context, opt):
    """Carries out the Dockerfile with `opt` for /opt, and returns the output. Its ARGs would only cost time."""
    output = ""
    for instruction, rest in dockerfile():
        rest = rest.replace("/opt/", f"{opt}/")
        if instruction == "WORKDIR":
            workdir = Path(rest)
        elif instruction == "ENV":
            machine.variables |= dict(pair.split("=") for pair in rest.split())
        elif instruction == "COPY":
            *sources, target = rest.split()
            (workdir / target).mkdir(parents=True, exist_ok=True)
            subprocess.run(["cp", "--recursive", *sources, workdir / target], cwd=context, check=True)
        elif instruction == "RUN":
            output += machine.run(rest, workdir)
    return output


@pytest.mark.slow
@pytest.mark.extended
def test_the_dockerfiles_lines_build_both_sides_from_the_lock(tmp_path):
    machine, base, servers = Machine.create(tmp_path), tmp_path / "base", tmp_path / "opt/vllm"
    make_base_image(machine, base)
    before = installed(base)

    output = build_image(machine, copy_checkout(tmp_path / "context"), tmp_path / "opt")

    assert verdicts(output) == BOTH_SIDES_WORK
    trainer = installed(base)
    assert trainer.pop("megatron-alive") == installed(servers)["megatron-alive"]
    added = dict(trainer.items() - before.items())
    assert added.items() <= LOCK.items()
    assert {"megatron-core", "tqdm", "trafilatura", "wandb", "pytest"} <= added.keys()
    assert not [name for name in added if name.startswith(("torch", "triton", "nvidia", "cuda", "vllm"))]
    assert LOCK.items() - installed(servers).items() == {("nvidia-nccl-cu13", LOCK["nvidia-nccl-cu13"])}
    assert machine.downloads() == [(str(servers), "flashinfer-cubin"), (str(servers), "flashinfer-jit-cache")]

    # The servers have the system's NCCL and no other, and nothing of the image's torch.
    maps = "import vllm; print(open('/proc/self/maps').read())"
    loaded = set(machine.run(f'"$ALIVE_VLLM_PYTHON" -c "{maps}"', tmp_path).split())
    assert {path for path in loaded if "libnccl" in path} == {str(NCCL)}
    assert not [path for path in loaded if path.startswith(str(base))]

    # Every file of the package is installed, and the command finds its recipes without the source.
    source = tmp_path / "opt/megatron-alive"
    for path in (source / "megatron_alive").rglob("*.*"):
        assert "__pycache__" in path.parts or (packages_of(base) / path.relative_to(source)).exists()
    assert "collected" in machine.run(f"make test-gpu PYTHON={base}/bin/python", source, PYTEST_ADDOPTS="--co")

    other_nccl = '"$ALIVE_VLLM_PYTHON" -m tools.check_imports --server-with-nccl=21805'
    assert "The trainer has NCCL 21805, but" in machine.run(other_nccl, source, succeeds=False)
    # The source in the working folder does not pass for an installation.
    machine.run(f"uv pip uninstall --python {servers} megatron-alive", tmp_path)
    assert "No module named 'megatron_alive'" in machine.run(import_check(), source, succeeds=False)


@pytest.mark.slow
@pytest.mark.extended
def test_set_up_on_gpus_downloads_kernels_and_keeps_the_cublas_that_transformer_engine_needs(tmp_path):
    machine, checkout = Machine.create(tmp_path), copy_checkout(tmp_path / "checkout")
    environment = checkout / ".venv"
    write_program(tmp_path / "bin/nvidia-smi", "echo 0")
    machine.run(f"make setup PYTHON={sys.executable}", checkout)
    assert LOCK.items() <= installed(environment).items()
    assert machine.downloads() == [(str(environment), "flashinfer-cubin"), (str(environment), "flashinfer-jit-cache")]

    # With the bindings left out, the check fails, but only after the real core library has loaded.
    output = machine.run("make setup-gpu", checkout, succeeds=False, DOWNLOAD_STATUS="1")
    assert "Could not download FlashInfer's kernels" in output
    assert "The trainer cannot import transformer_engine.pytorch" in output
    wanted = LOCK | GPU_LOCK
    del wanted["transformer-engine-torch"]
    assert wanted.items() <= installed(environment).items()
    load_core = ".venv/bin/python -c 'import torch, transformer_engine.common'"
    machine.run(load_core, checkout)

    (checkout / "requirements.lock").touch()
    again = machine.run("make setup", checkout, succeeds=False)
    assert "Compiling" in output and "Compiling" not in again and "The trainer cannot import" in again
    assert wanted.items() <= installed(environment).items()

    # Once this loads, the second lock can do without a cuBLAS.
    machine.run(f"uv pip install --python .venv --no-deps nvidia-cublas=={LOCK['nvidia-cublas']}", checkout)
    assert "undefined symbol: cublasLt" in machine.run(load_core, checkout, succeeds=False)
