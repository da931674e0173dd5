# Not yet built or run. NVIDIA's PyTorch image brings Transformer Engine and apex:
#   docker build -f launch/Dockerfile --build-arg NGC_TAG=YY.MM -t megatron-rl .
# Choose a tag with Python 3.12 and torch 2.11 or later.
ARG NGC_TAG
FROM nvcr.io/nvidia/pytorch:${NGC_TAG}-py3

# SGLang pins its own torch, which would displace the one that Transformer Engine was built for.
# So it gets an environment of its own; point the job at it with
#   'server.command=[/opt/sglang/bin/python, -m, sglang.launch_server]'
RUN python -m venv /opt/sglang && PIP_CONSTRAINT= /opt/sglang/bin/pip install --no-cache-dir sglang==1.0.1

COPY pyproject.toml README.md /opt/megatron-rl/
COPY requirements /opt/megatron-rl/requirements
COPY megatron_rl /opt/megatron-rl/megatron_rl
COPY patches /opt/megatron-rl/patches
RUN pip install --no-cache-dir /opt/megatron-rl
