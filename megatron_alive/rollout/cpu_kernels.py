"""Compiles vLLM's CPU kernels, which its PyPI wheel lacks, from its source package into a cache."""

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import distribution, version
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from megatron_alive.base.disk import cache_folder
from megatron_alive.base.errors import RunError, UserError

VLLM_VERSION = "0.35.0"
SOURCE_SHA256 = "758a8282ddf63ef398bed8a94f4721f7030c97b87a9224ff3fae7039d83a538a"
# The slowest first, so that no core waits for them at the end.
SOURCES = (
    "cpu_attn", "torch_bindings", "cpu_fused_moe", "sgl-kernels/fla", "mamba_cpu", "activation", "block_table",
    "cpu_isa", "dynamic_4bit_int_moe_cpu", "fp8_quant", "input_batch", "layernorm", "mla_decode", "pos_encoding",
    "sampling_kernels", "spec_decode_utils", "utils",
)  # fmt: skip
FLAGS = (
    "-std=gnu++20", "-O2", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-w", "-DVLLM_CPU_EXTENSION",
    "-DVLLM_STANDALONE_CPU_MRV2", "-DTORCH_EXTENSION_NAME=_C_AVX2", "-DPy_LIMITED_API=3",
)  # fmt: skip
# The experts' kernel is twice as fast with AVX-512, so a second library has it so. Both are built, since a cluster's
# nodes may differ. The other files' vector types have the same names and another layout, hence the namespace.
EXPERTS_SOURCE = "cpu_fused_moe"
AVX512 = "avx512f", "avx512bw", "avx512dq", "avx512vl"
AVX512_FLAGS = *(f"-m{feature}" for feature in AVX512), "-Dvec_op=wide_vec_op"
LIBRARY, AVX512_LIBRARY = "kernels.so", "kernels-avx512.so"
MAX_COMPILERS = 8
# The one block of bindings that needs oneDNN, which vLLM's own build downloads from GitHub.
ONEDNN_GUARD = "#if defined(__AVX512F__) || defined(__AVX2__) ||"


def has_own_kernels() -> bool:
    """Returns whether the installed vLLM is its makers' CPU build, which needs nothing from us."""
    return "cpu" in version("vllm")


def _features() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def library_path() -> Path:
    recipe = hashlib.sha256(repr((SOURCES, FLAGS, AVX512_FLAGS)).encode()).hexdigest()[:8]
    folder = cache_folder() / f"vllm-{version('vllm')}-torch-{version('torch')}-{recipe}"
    return folder / (AVX512_LIBRARY if _features().issuperset(AVX512) else LIBRARY)


def ensure_library() -> Path:
    """Returns the path of the compiled kernels. Builds them first if the cache has none."""
    _check_machine()
    library = library_path()
    if library.exists():
        return library
    _require_system_packages()
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_name("kernels.lock")):
        if not library.exists():
            print(f"Compiling vLLM's CPU kernels, once (about 6 CPU-minutes), into {library.parent}", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
                source = _fetch_source(Path(scratch))
                for built in _compile(source):
                    built.rename(library.with_name(built.name))
    return library


def _check_machine() -> None:
    advice = "Install vLLM's own CPU build instead: https://docs.vllm.ai/en/latest/getting_started/installation/cpu"
    if version("vllm") != VLLM_VERSION:
        raise UserError(
            f"CPU kernels can be built for vLLM {VLLM_VERSION}, but {version('vllm')} is installed. {advice}"
        )
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or "avx2" not in _features():
        raise UserError(f"CPU kernels can be built only on x86-64 Linux with AVX2. {advice}")


def _missing_packages() -> list[str]:
    if shutil.which("g++") is None:
        return ["g++", "libnuma-dev"]
    probe = subprocess.run(["g++", "-E", "-x", "c++", "-"], input=b"#include <numa.h>", capture_output=True)
    missing = ["libnuma-dev"] if probe.returncode else []
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        missing.append(f"python{sysconfig.get_python_version()}-dev")
    return missing


def install_system_packages() -> None:
    """Installs what building the kernels needs with apt-get, where that is allowed. Only `alive setup` calls it."""
    missing = _missing_packages()
    is_root = os.geteuid() == 0
    can_install = shutil.which("apt-get") and (is_root or shutil.which("sudo"))
    if not (missing and can_install):
        return
    print(f"Installing {' '.join(missing)} with apt-get", file=sys.stderr)
    apt = ["apt-get"] if is_root else ["sudo", "--non-interactive", "apt-get"]
    for action in (["update"], ["install", "--yes", *missing]):
        subprocess.run([*apt, *action], stdin=subprocess.DEVNULL, capture_output=True)


def _require_system_packages() -> None:
    if missing := _missing_packages():
        raise UserError(
            "vLLM's CPU kernels need system packages that are missing. On Debian or Ubuntu, run `alive setup`, or:\n"
            f"  sudo apt-get install {' '.join(missing)}\n"
            "(on Fedora or RHEL they are gcc-c++, numactl-devel and python3-devel)"
        )


def _fetch_source(scratch: Path) -> Path:
    """Unpacks the C++ part of vLLM's source package. pip would run its build just to download it."""
    from unearth import PackageFinder

    index = os.environ.get("PIP_INDEX_URL") or os.environ.get("UV_DEFAULT_INDEX") or "https://pypi.org/simple/"
    finder = PackageFinder(index_urls=[index], no_binary=["vllm"])
    archive = scratch / "vllm.tar.gz"
    try:
        found = finder.find_best_match(f"vllm=={VLLM_VERSION}").best
        if found is None:
            raise LookupError("the package index does not list it, or cannot be reached")
        with finder.session.get_stream(found.link.normalized) as response, archive.open("wb") as file:
            response.raise_for_status()
            file.writelines(response.iter_bytes())
    except Exception as error:
        # The index's address may hold a password, and the HTTP client's messages repeat it.
        cause = error if isinstance(error, LookupError) else type(error).__name__
        raise UserError(
            f"Could not download vLLM {VLLM_VERSION}'s source package: {cause}. PIP_INDEX_URL names another index."
        ) from None
    if hashlib.sha256(archive.read_bytes()).hexdigest() != SOURCE_SHA256:
        raise UserError(f"The index served a vLLM {VLLM_VERSION} source package whose SHA-256 is not {SOURCE_SHA256}.")
    folder = f"vllm-{VLLM_VERSION}/csrc"
    with tarfile.open(archive) as tar:
        tar.extractall(scratch, [member for member in tar if member.name.startswith(folder)], filter="data")
    return scratch / folder


def _compile(csrc: Path) -> list[Path]:
    cpu = csrc / "cpu"
    bindings = cpu / "torch_bindings.cpp"
    bindings.write_text(bindings.read_text().replace(ONEDNN_GUARD, "#if defined(__AVX512F__) ||"))
    _run([sys.executable, cpu / "generate_cpu_attn_dispatch.py"])

    torch = Path(str(distribution("torch").locate_file("torch")))
    includes = [csrc, cpu, torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    compiler = ["g++", *FLAGS, *(f"-I{folder}" for folder in includes)]
    # Parsing torch's headers is most of the work for all but a few files, so it is done once.
    header = csrc / "precompiled.h"
    header.write_text("#include <torch/all.h>\n")
    _run([*compiler, "-x", "c++-header", header, "-o", f"{header}.gch"])

    def compile_one(name: str, flags: Sequence[str] = (), suffix: str = ".o") -> Path:
        compiled = cpu / f"{name}{suffix}"
        _run([*compiler, *flags, "-include", header, "-c", cpu / f"{name}.cpp", "-o", compiled])
        return compiled

    def link(name: str, objects: dict[str, Path]) -> Path:
        links = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10", "-lnuma"]
        _run(["g++", "-shared", "-fopenmp", *objects.values(), *links, "-o", csrc / name])
        return csrc / name

    with ThreadPoolExecutor(min(MAX_COMPILERS, len(os.sched_getaffinity(0)))) as pool:
        wide_experts = pool.submit(compile_one, EXPERTS_SOURCE, AVX512_FLAGS, "-avx512.o")
        compiled = tqdm(pool.map(compile_one, SOURCES), total=len(SOURCES), unit="file", disable=None)
        objects = dict(zip(SOURCES, compiled, strict=True))
    return [link(LIBRARY, objects), link(AVX512_LIBRARY, objects | {EXPERTS_SOURCE: wide_experts.result()})]


def _run(command: Sequence[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RunError(f"Building vLLM's CPU kernels failed (g++ 12 or later is needed):\n{result.stderr[-3000:]}")
