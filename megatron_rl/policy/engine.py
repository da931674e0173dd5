"""One rank's part of the policy. Methods take this replica's share of the turns and are collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from megatron_rl.algorithms.batch import TrainTurn
from megatron_rl.algorithms.objective import Objective
from megatron_rl.config.schema import AdamConfig, ModelConfig, ParallelConfig, TrainConfig
from megatron_rl.data.microbatch import Microbatch, build_microbatch
from megatron_rl.data.packing import pack
from megatron_rl.kernels import attention
from megatron_rl.kernels.head import HeadSettings, check_row_kernels
from megatron_rl.models.families import read_architecture
from megatron_rl.models.hf_folder import EXPORT_BYTES, write_folder
from megatron_rl.models.weight_files import WeightFiles
from megatron_rl.policy import builder
from megatron_rl.policy.backend import Backend
from megatron_rl.policy.layers import AttentionInputs
from megatron_rl.policy.offload import HostCopy, Parking
from megatron_rl.policy.optimizer import Optimizer
from megatron_rl.policy.scoring import AttachGradient, HeadInputs, on_device, token_inputs, train_head
from megatron_rl.policy.statistics import Statistics
from megatron_rl.policy.weights import Bucket, ShardedWeights
from megatron_rl.runtime import watchdog
from megatron_rl.runtime.errors import InputError
from megatron_rl.runtime.world import World


@dataclass
class Work:
    """What this replica has computed."""

    flops: float = 0.0
    tokens: int = 0
    tokens_unshared: int = 0


class Engine:
    def __init__(
        self,
        world: World,
        backend: Backend,
        folder: Path,
        model: ModelConfig,
        parallel: ParallelConfig,
        train: TrainConfig,
        adam: AdamConfig,
        temperature: float,
    ) -> None:
        self.world, self.backend, self.folder, self.model = world, backend, folder, model
        self.parallel, self.train = parallel, train
        self.architecture = read_architecture(folder)
        files = WeightFiles(folder, self.architecture)
        self._check_kernels()
        builder.initialize_groups(world, parallel)
        self.config = builder.transformer_config(self.architecture, model, parallel, train, backend)
        self.chunks = builder.build_chunks(self.config, self.architecture, parallel, world.device)
        if parallel.overlap_grad_reduce:
            no_sync = [chunk.no_sync for chunk in self.chunks]
            self.config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self.weights = ShardedWeights(
            world, self.architecture, builder.held_shards(self.chunks, self.architecture), self.config.params_dtype
        )
        self.weights.load(files)
        self.optimizer = Optimizer(self.chunks, adam)
        self.head = HeadSettings(
            self.architecture.vocab_size,
            temperature,
            parallel_state.get_tensor_model_parallel_group(),
            float32_logits=train.logits_dtype == "float32",
            chunk_rows=train.head_chunk_tokens,
        )
        self.frequencies = attention.rotary_frequencies(self.architecture).to(world.device)
        self.replica = parallel_state.get_data_parallel_rank()
        replica_of = world.all_gather(self.replica)
        self.replica_ranks = [[r for r, own in enumerate(replica_of) if own == i] for i in range(max(replica_of) + 1)]
        self.work = Work()
        self.reference: list[HostCopy] = []
        self.parked_state, self.parked_weights = Parking(), Parking()
        self.has_gradient, self.gather_pending = False, parallel.overlap_param_gather

    @property
    def leads_replica(self) -> bool:
        return self.world.rank == self.replica_ranks[self.replica][0]

    @torch.no_grad()
    def logprobs(self, turns: list[TrainTurn]) -> list[np.ndarray]:
        """Of each turn's response, on every rank of the replica."""
        microbatches, device = self.microbatches(turns, passes=1), self.world.device
        values = torch.zeros(sum(len(turn.response) for turn in turns), device=device)
        parts = dict(zip(map(id, microbatches), values.split([batch.turn_bounds[-1] for batch in microbatches])))

        def score(microbatch: Microbatch, head: HeadInputs) -> Tensor:
            parts[id(microbatch)][on_device(microbatch.held, device)] = head.logprobs(self.head)
            return values.new_zeros(())

        self.settle_weights()
        self.run_schedule(microbatches, score, forward_only=True)
        for group in (parallel_state.get_context_parallel_group(), parallel_state.get_pipeline_model_parallel_group()):
            if group.size() > 1:
                dist.all_reduce(values, group=group)
        packed = [turn for microbatch in microbatches for turn in microbatch.turns]
        by_turn = dict(zip(packed, values.cpu().split([len(turn.response) for turn in packed]))) if packed else {}
        return [by_turn[turn].numpy() for turn in turns]

    def accumulate(self, turns: list[TrainTurn], objective: Objective, statistics: Statistics) -> None:
        """Adds the gradient of the turns' loss. Ranks combine their gradients in `optim_step`."""
        if self.has_gradient and self.parallel.overlap_grad_reduce:
            raise InputError("parallel.overlap_grad_reduce allows one forward_backward before each optim_step")
        reports = parallel_state.get_tensor_model_parallel_rank() == 0

        def score(microbatch: Microbatch, head: HeadInputs) -> Tensor:
            inputs = token_inputs(microbatch, self.world.device)
            out, turn_log_ratio = train_head(head, microbatch, inputs, objective, self.head)
            if reports and len(head.targets):
                turn = microbatch.turns[0]
                starting = inputs.old_logprobs if turn.old_logprobs is not turn.sampler_logprobs else None
                starting = out.logprobs if turn.minibatch == 0 else starting
                statistics.add(
                    *objective.statistics(inputs, out.loss, out.logprobs, out.entropy, turn_log_ratio, starting)
                )
            return AttachGradient.apply(head.hidden, head.weight, out, self.parallel.overlap_grad_reduce)

        with torch.enable_grad():
            self.run_schedule(self.microbatches(turns, passes=3), score, forward_only=False)
        self.has_gradient, self.gather_pending = True, False

    def optim_step(self, lr: float) -> float:
        """Returns the gradient's norm. If that is not finite, no rank has changed anything."""
        if not self.has_gradient:
            raise InputError("optim_step needs a forward_backward first")
        finalize_model_grads(self.chunks)
        norm = self.optimizer.step(lr)
        self.clear_gradient()
        self.gather_pending = self.parallel.overlap_param_gather
        return norm

    def discard_gradient(self) -> None:
        """After a whole `accumulate`, in place of `optim_step`."""
        finalize_model_grads(self.chunks)  # overlapped reductions must end first
        self.clear_gradient()

    def clear_gradient(self) -> None:
        self.optimizer.megatron.zero_grad()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self.has_gradient = False

    def take_work(self) -> Work:
        work, self.work = self.work, Work()
        return work

    def settle_weights(self) -> None:
        """With an overlapped gather, weights are stale after a step until the next forward pass."""
        if self.gather_pending:
            for chunk in self.chunks:
                chunk.start_param_sync(force_sync=True)
        self.gather_pending = False

    def buckets(self, bucket_bytes: float, buffers: int = 1) -> Iterator[Bucket]:
        self.settle_weights()
        return self.weights.gather(bucket_bytes, buffers)

    def export(self, target: Path, bucket_bytes: float = EXPORT_BYTES) -> None:
        buckets = self.buckets(bucket_bytes)
        if self.world.is_leader:
            write_folder(target, self.folder, self.model.dtype, (bucket.tensors() for bucket in buckets))
        for _ in buckets:
            pass
        self.world.barrier()

    def freeze_reference(self) -> None:
        """Keeps today's weights in host memory."""
        self.reference = [HostCopy(buffer.param_data) for buffer in self._buffers()]

    @contextmanager
    def reference_weights(self) -> Iterator[None]:
        """Swaps the reference into the policy's own memory, so that it never takes any of the GPU's."""
        self.settle_weights()
        live = [buffer.param_data for buffer in self._buffers()]
        current = [HostCopy(values) for values in live]
        for values, reference in zip(live, self.reference):
            reference.write_to(values)
        try:
            yield
        finally:
            for values, own in zip(live, current):
                own.write_to(values)

    def offload(self, keep_weights: bool = False) -> None:
        """Frees the device for colocated servers. Call between optimizer steps."""
        self.settle_weights()
        weights = [buffer.param_data for buffer in self._buffers()]
        self.parked_state.park((buffer.grad_data for buffer in self._buffers()), keep_values=False)
        shared = {values.untyped_storage()._cdata for values in weights}  # float32 weights are their own masters
        self.parked_state.park(t for t in self.optimizer.state_tensors() if t.untyped_storage()._cdata not in shared)
        if keep_weights:
            self.parked_weights.restore()
        else:
            self.parked_weights.park(weights)

    def onload(self) -> None:
        self.parked_weights.restore()
        self.parked_state.restore()

    def close(self) -> None:
        self.world.barrier()
        parallel_state.destroy_model_parallel()

    def _buffers(self) -> list[Any]:
        return [buffer for chunk in self.chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]

    def _check_kernels(self) -> None:
        if self.world.device.type == "cuda":
            from megatron_rl.kernels import rows_triton

            check_row_kernels(rows_triton, self.world.device)
            gathers_keys = self.train.share_prefixes or self.parallel.context > 1
            dtype = getattr(torch, self.model.dtype)
            attention.check_attention(self.world.device, dtype, self.architecture.attention.head_size, gathers_keys)

    def microbatches(self, turns: list[TrainTurn], passes: int) -> list[Microbatch]:
        parallel = self.parallel
        multiple = parallel.pipeline if parallel.virtual_pipeline > 1 else 1  # the interleaved schedule's rule
        budget = self.train.max_tokens_per_microbatch * parallel.context
        least = 2 * parallel.pipeline - 1  # enough to keep a pipeline busy
        bundles, share = pack(turns, budget, self.architecture, self.train.share_prefixes, least, multiple)
        self.work.flops += passes * sum(bundle.flops for bundle in bundles)
        self.work.tokens += sum(bundle.tokens for bundle in bundles)
        self.work.tokens_unshared += sum(bundle.keys for bundle in bundles)
        count = -(-max(len(bundles), 1) // multiple) * multiple
        if parallel.expert > 1:  # replicas exchange tokens in every microbatch
            count = int(self.world.maximum(count))
        padding = (parallel.tensor if self.config.sequence_parallel else 1) * (16 if self.model.fp8 else 1)
        context_rank = parallel_state.get_context_parallel_rank()
        contents = [bundle.turns for bundle in bundles] + [[]] * (count - len(bundles))
        return [build_microbatch(content, share, padding, parallel.context, context_rank) for content in contents]

    def run_schedule(
        self, microbatches: list[Microbatch], score: Callable[[Microbatch, HeadInputs], Tensor], forward_only: bool
    ) -> None:
        def forward_step(iterator: Iterator[Microbatch], chunk: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            watchdog.progress()
            microbatch = next(iterator)
            output = chunk(
                on_device(microbatch.tokens, self.world.device)[None],
                position_ids=None,
                attention_mask=None,
                packed_seq_params=self._attention_inputs(microbatch),
                output_processor=lambda **stage: score(microbatch, HeadInputs.select(microbatch, **stage)),
            )
            return output, lambda loss: (loss, 0, None)

        get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(microbatches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(microbatches),
            seq_length=len(microbatches[0].tokens) * self.parallel.context,
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _attention_inputs(self, microbatch: Microbatch) -> AttentionInputs:
        device = self.world.device
        key_index = None if microbatch.key_index is None else on_device(microbatch.key_index, device)
        segments = attention.Segments(microbatch.query_lengths, microbatch.key_lengths, key_index, device)
        positions = on_device(microbatch.positions, device)
        return AttentionInputs.of(
            segments, attention.rotary_table(self.frequencies, positions, self.config.params_dtype)
        )
