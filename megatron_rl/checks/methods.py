"""What LoRA, distillation and a critic cannot be combined with."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from megatron_rl.algorithms.loss_config import bind_loss, loss_problems
from megatron_rl.config.load import Finding, unused
from megatron_rl.config.schema import Config, ModelConfig, ParallelConfig
from megatron_rl.layout.ranks import layers_per_chunk
from megatron_rl.models.architecture import Architecture
from megatron_rl.models.lora import lora_for
from megatron_rl.runtime.errors import InputError


def method_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    algorithm = config.algorithm
    if model:
        yield from lora_conflicts(config.model, config.parallel, model)
    if not any(loss_problems(algorithm.loss_fn, algorithm.loss_fn_config)):
        inputs = bind_loss(algorithm.loss_fn, algorithm.loss_fn_config).inputs
        yield from _critic_conflicts(config, inputs)
        yield from _distillation_conflicts(config, inputs)


def lora_conflicts(settings: ModelConfig, parallel: ParallelConfig, model: Architecture) -> Iterator[Finding]:
    if not settings.lora:
        return
    if settings.fp8:
        yield Finding("model.lora model.fp8", "is not implemented with model.fp8; remove one")
    try:
        lora = lora_for(settings.lora, model)
    except InputError as error:
        yield Finding("model.lora", str(error))
        return
    if settings.lora.sync == "adapter" and lora.why_not_served:
        yield Finding("model.lora.sync", f"SGLang cannot serve this adapter, since {lora.why_not_served}; use auto")
    if parallel.pipeline * parallel.virtual_pipeline <= len(model.layers):
        adapted = {int(name.split(".")[2]) for name in lora.shapes}
        for first, end in pairwise([0, *accumulate(layers_per_chunk(model, parallel))]):
            if not adapted & set(range(first, end)):
                why = f"leaves layers {first} to {end - 1}, a whole pipeline chunk, with nothing to train"
                yield Finding("model.lora.targets parallel.pipeline", f"{why}; add targets, or use fewer stages")
                return


def _critic_conflicts(config: Config, loss_inputs: tuple[str, ...]) -> Iterator[Finding]:
    if not config.algorithm.has_critic:
        needs = ("algorithm.advantage: gae", "algorithm.advantage")
        yield from unused("algorithm", config.algorithm, "lam whiten", *needs)
        yield from unused("critic", config.critic, " ".join(type(config.critic).model_fields), *needs)
        return
    if "advantages" not in loss_inputs:
        yield Finding("algorithm.advantage algorithm.loss_fn", "gae trains a critic, but this loss takes no advantages")


def _distillation_conflicts(config: Config, loss_inputs: tuple[str, ...]) -> Iterator[Finding]:
    settings = config.algorithm.distillation
    name = "algorithm.distillation"
    needs_teacher = settings.coef > 0 or "teacher_logprobs" in loss_inputs
    if settings.coef and "advantages" not in loss_inputs:
        yield Finding(f"{name}.coef algorithm.loss_fn", "changes the advantages, which this loss does not take")
    if config.data.supervised and (needs_teacher or settings.teacher):
        yield Finding(name, "scores the policy's own samples, which data.supervised lacks; remove one")
    elif needs_teacher and not settings.teacher and config.rollout.replay is None:
        yield Finding(f"{name}.teacher", "is required for distillation; give a model, or an SGLang server's URL")
    elif not needs_teacher:
        yield from unused(name, settings, "teacher", f"{name}.coef", f"{name}.coef")
    if not settings.model:
        yield from unused(name, settings, "tensor", "a teacher that the job serves", f"{name}.teacher")
    if not settings.urls:
        yield from unused(name, settings, "tokenizer", "a teacher at a URL", f"{name}.teacher")
    if shared := {url.rstrip("/") for url in settings.urls} & {url.rstrip("/") for url in config.rollout.servers}:
        yield Finding(f"{name}.teacher", f"{min(shared)} is in rollout.servers too, whose weights the job replaces")
