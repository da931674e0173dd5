"""One GPU server rank, made of SGLang's own argument parser and receiving functions. It runs as a `Worker`."""

import contextlib
import importlib.machinery
import os
import sys
import zlib
from unittest import mock

if f"{__name__}:Receiver" in sys.argv and os.environ.get("NULL_CUDA_MESSAGES"):  # as the trainer does
    from tests.null_cuda import library

    library.install()
    from tests.null_cuda.host_values import HostValues

import torch
import torch.distributed as dist
from aiohttp import web

from megatron_rl.benchmarks.stand_in import StandIn
from megatron_rl.servers.extensions import megatron_rl_loader
from megatron_rl.servers.launch.cuda_libraries import nccl_version
from megatron_rl.servers.launch.process import LOADER
from megatron_rl.servers.pauses import Member, Pause


class MissingKernels:
    """Imports anything under sgl_kernel as a mock. The parser imports it and calls nothing."""

    def find_spec(self, name, *_):
        return importlib.machinery.ModuleSpec(name, self) if name.split(".")[0] == "sgl_kernel" else None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


class Receiver(StandIn):
    async def parse(self, flags, names):
        from sglang.srt.arg_groups.overrides import resolved_view
        from sglang.srt.server_args import prepare_server_args

        arguments = prepare_server_args(flags)
        arguments.resolve_once()
        return {name: getattr(resolved_view(arguments), name) for name in names}

    async def move_to(self, device, is_colocated):
        self.is_colocated = is_colocated
        torch.cuda.set_device(device)
        if not dist.is_initialized():
            dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
            self.url = await self.start()
            self.groups = {}

    async def take_received(self):
        return {name: tensor.float().numpy() for name, tensor in self.received.items()}

    # These stand for the rollout process's `Pauses`.

    async def begin(self, version, only_stale):
        self.received = {}
        ranks = (torch.cuda.current_device(),) if self.is_colocated else ()
        return Pause([Member("the receiver", 1, 1, self.url, ranks, nccl_version())], {})

    async def is_up(self, member):
        return True

    async def explain_failure(self):
        return ""

    async def end(self, members, version, adapter):
        pass

    async def handle(self, request):
        body = await request.json()
        if request.path == "/init_weights_update_group":
            meeting, name = f"tcp://{body['master_address']}:{body['master_port']}", body["group_name"]
            place = {"world_size": body["world_size"], "rank": body["rank_offset"]}
            self.groups[name] = init_custom_process_group(body["backend"], meeting, group_name=name, **place)
        if request.path == "/update_weights_from_distributed":
            bucket = FlattenedTensorBucket.empty(body["names"], body["dtypes"], body["shapes"], "cuda")
            dist.broadcast(bucket.get_flattened_tensor(), src=0, group=self.groups[body["group_name"]])
            self._keep(bucket)
        if request.path == "/update_weights_from_tensor":
            monkey_patch_torch_reductions()
            (payload,) = body["serialized_named_tensors"]
            content = MultiprocessingSerializer.deserialize(payload)
            if body["load_format"] == LOADER:
                with HostValues() if os.environ.get("NULL_CUDA_MESSAGES") else contextlib.nullcontext():
                    megatron_rl_loader.load(self.model, [(name, tensor.cuda()) for name, tensor in content])
            else:
                self._keep(FlattenedTensorBucket(**content))
        if request.path == "/destroy_weights_update_group":
            dist.destroy_process_group(self.groups.pop(body["group_name"]))
        if request.path == "/weights_checker":
            checksums = {name: zlib.crc32(value.float().numpy().tobytes()) for name, value in self.received.items()}
            return web.json_response({"ranks": [{"parallelism_info": [{"tp_rank": 0}], "checksums": checksums}]})
        return web.json_response({"success": True})

    @property
    def model(self):
        model = torch.nn.Module()
        model.load_weights = lambda tensors: self.received.update((name, value.cpu()) for name, value in tensors)
        return model

    def _keep(self, bucket):
        assert bucket.get_flattened_tensor().device.index == torch.cuda.current_device()
        self.received |= {name: tensor.cpu() for name, tensor in bucket.reconstruct_tensors()}


if f"{__name__}:Receiver" in sys.argv:
    # Only in the worker: the trainer's process imports this file too, to name the methods.
    from sglang.srt.utils import MultiprocessingSerializer, init_custom_process_group
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    sys.meta_path.append(MissingKernels())
