# The trainer uses this image's torch, Transformer Engine and Apex. vLLM pins a torch of its own, for which those
# were not built, so it gets a separate environment. See docs/reference/results.md for what has and has not been run.
ARG BASE=nvcr.io/nvidia/pytorch:26.09-py3
FROM ${BASE}

# Under Apptainer the image is read-only, so Python could not write its bytecode later.
ARG UV_COMPILE_BYTECODE=1
ARG UV_NO_CACHE=1
ENV ALIVE_VLLM_PYTHON=/opt/vllm/bin/vllm-python
WORKDIR /opt/megatron-alive

COPY requirements.lock ./
COPY tools/build_image.sh tools/download_kernels.sh tools/vllm_python.sh tools/
RUN bash tools/build_image.sh servers /opt/vllm

COPY . ./
RUN bash tools/build_image.sh project /opt/vllm
RUN bash tools/build_image.sh check
