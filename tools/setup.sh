#!/usr/bin/env bash
# Builds .venv: Python 3.12, the locked packages, this project, and vLLM's kernels for this machine.
# With --gpu it adds Transformer Engine, and prepares for GPUs even if this machine has none, as on a login node.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    printf '%s\n' "$@" >&2
    exit 2
}

apt_install() {
    local apt=(apt-get)
    [ "$(id -u)" = 0 ] || apt=(sudo --non-interactive apt-get)
    { "${apt[@]}" update && "${apt[@]}" install --yes "$@"; } </dev/null >&2
}

find_uv() {
    command -v uv && return
    if [ ! -x .tools/uv/bin/uv ]; then
        python3 -m venv --clear .tools/uv >&2 || { apt_install python3-venv && python3 -m venv --clear .tools/uv >&2; } ||
            fail "Set-up needs Python's venv module. Run: sudo apt-get install python3-venv"
        .tools/uv/bin/pip install --quiet --disable-pip-version-check "$(grep '^uv==' requirements.lock)" >&2 ||
            fail "Could not install uv from the package index. PIP_INDEX_URL names another index."
    fi
    echo "$PWD/.tools/uv/bin/uv"
}

find_python() {
    local candidate conda
    # pyenv's shims refuse a version that is not selected, so its folders are tried too.
    for candidate in ${PYTHON:+"$PYTHON"} python3.12 python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12*/bin/python \
        .tools/python/bin/python; do
        "$candidate" -c 'import sys; assert sys.version_info[:2] == (3, 12); print(sys.executable)' 2>/dev/null && return
    done
    echo "Fetching Python 3.12" >&2
    "$uv" python install --no-bin 3.12 >&2 && "$uv" python find --managed-python 3.12 && return
    for conda in micromamba mamba conda; do
        command -v "$conda" >/dev/null &&
            "$conda" create --yes --quiet --prefix "$PWD/.tools/python" --override-channels -c conda-forge python=3.12 >&2 &&
            echo "$PWD/.tools/python/bin/python" && return
    done
    fail "Could not find or fetch Python 3.12. Install it, then run: make setup PYTHON=/path/to/python3.12"
}

install() {
    "$uv" pip install --quiet --python .venv --no-deps "$@"
}

has_gpu() {
    .venv/bin/python -c 'from megatron_alive.process.machine import visible_gpus; exit(not visible_gpus())'
}

download_kernels() {
    bash tools/download_kernels.sh .venv ||
        echo "Could not download FlashInfer's kernels, so servers will start slowly or do without them." \
            "To try again, run: bash tools/download_kernels.sh .venv" >&2
}

require_compiler() {
    local headers
    headers=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
    command -v "${CXX:-g++}" >/dev/null && [ -f "$headers/Python.h" ] && return
    fail "Transformer Engine is compiled with ${CXX:-g++} and $headers/Python.h, and one of them is missing." \
        "On Debian or Ubuntu, run: sudo apt-get install g++ python3.12-dev"
}

install_transformer_engine() {
    local versions record=.venv/transformer-engine-built-for options=()
    versions=$(grep -h -e '^torch==' -e '^transformer-engine-torch==' requirements.lock requirements-gpu.lock)
    # uv would keep bindings that were compiled for another torch, or take them from its cache.
    if [ "$(cat "$record" 2>/dev/null)" != "$versions" ]; then
        echo "Compiling Transformer Engine's bindings to torch, once" >&2
        options=(--no-cache --reinstall-package transformer-engine-torch)
    fi
    # The headers come from torch's CUDA wheels, so no toolkit is needed, and one of another version does no harm.
    CUDA_HOME='' NVTE_BUILD_USE_NVIDIA_WHEELS=1 NVTE_PYTORCH_FORCE_BUILD=TRUE MAX_JOBS="${MAX_JOBS:-4}" \
        install --no-build-isolation --requirements requirements-gpu.lock "${options[@]}" ||
        fail "Could not install Transformer Engine. If the compiler ran out of memory, run: make setup-gpu MAX_JOBS=1"
    echo "$versions" >"$record"
}

uv=$(find_uv)
if ! .venv/bin/python -c 'import sys; assert sys.version_info[:2] == (3, 12)' 2>/dev/null; then
    python=$(find_python)
    "$uv" venv --quiet --clear --python "$python" .venv
fi
# uv does not read pip's setting.
[ -z "${PIP_INDEX_URL:-}" ] || export UV_DEFAULT_INDEX="${UV_DEFAULT_INDEX:-$PIP_INDEX_URL}"
# Without bytecode vLLM starts three times slower wherever Python may not write its own.
export UV_COMPILE_BYTECODE="${UV_COMPILE_BYTECODE:-1}"

# An environment that has Transformer Engine keeps it, since torch's own cuBLAS would stop it from loading.
with_transformer_engine=false
locks=(--requirements requirements.lock)
if [ "${1:-}" = --gpu ] || "$uv" pip show --quiet --python .venv transformer-engine-cu13; then
    require_compiler
    with_transformer_engine=true
    locks+=(--overrides requirements-gpu.lock)
fi

echo "Installing the locked packages into .venv (about 9 GB)" >&2
install --editable .
install "${locks[@]}"
# uv leaves out an editable package.
.venv/bin/python -m compileall -q megatron_alive
# Transformer Engine's Python, without its kernels, for the tests. Megatron must not find it on the usual path.
install --target .venv/transformer-engine "$(grep '^transformer-engine==' requirements-gpu.lock)"
if "$with_transformer_engine"; then
    install_transformer_engine
    download_kernels
    .venv/bin/python -m tools.check_imports
elif has_gpu; then
    download_kernels
else
    .venv/bin/alive setup
fi
