# Not yet built or run. It needs NVIDIA's driver 580 or later on the host:
#   docker build -f launch/Dockerfile -t megatron-rl .
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

# Triton compiles against Python's headers at run time. The verbs packages let NCCL use InfiniBand.
RUN apt-get update && apt-get install -y --no-install-recommends \
      python3.12-venv python3.12-dev g++ libnuma1 libibverbs1 ibverbs-providers bubblewrap \
    && rm -rf /var/lib/apt/lists/*

# Trainer and servers share one environment, so that both have the same NCCL.
ENV VIRTUAL_ENV=/opt/sglang PATH=/opt/sglang/bin:$PATH UV_NO_CACHE=1
# The base image's CUDA libraries must not come before those that torch brings.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /opt/megatron-rl
COPY requirements requirements
COPY launch/install-transformer-engine launch/
RUN python3.12 -m venv /opt/sglang && pip install --no-cache-dir uv==0.13.15 \
    && grep -v '^transformer-engine' requirements/cuda.txt | uv pip install -r - \
    && launch/install-transformer-engine /opt/sglang

COPY pyproject.toml README.md ./
COPY megatron_rl megatron_rl
COPY patches patches
RUN uv pip install --no-deps .
