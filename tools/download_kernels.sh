#!/usr/bin/env bash
# Installs FlashInfer's compiled kernels into an environment that has vLLM: download_kernels.sh ENVIRONMENT
# Without them vLLM fetches or compiles kernels at every start, or does without them in a job that is offline.
set -euo pipefail
programs=$(cd "$1/bin" && pwd)

# FlashInfer installs with the uv on the path, and the environment has no pip for it to fall back on.
export PATH="$PATH:$programs"
# vLLM's command fails unless it finds a device, which a build or a login node lacks. The kernels are CUDA's regardless.
VLLM_TARGET_DEVICE=cpu "$programs/vllm" download-kernels
