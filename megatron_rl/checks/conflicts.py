"""Settings that conflict with each other, with the model or with the number of ranks."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from megatron_rl.algorithms.advantages import advantage_problems
from megatron_rl.algorithms.loss_config import loss_problems, takes_reference
from megatron_rl.checks.methods import method_conflicts
from megatron_rl.checks.server_flags import flag_conflicts
from megatron_rl.checks.task import sampling_cautions, sampling_conflicts, task_conflicts
from megatron_rl.config.defaults import keeps_cache_for_routes, leaves_staleness_uncorrected
from megatron_rl.config.load import Finding, unused
from megatron_rl.config.schema import AdamConfig, Config, ParallelConfig, TrainConfig
from megatron_rl.config.server_flags import Arguments, attention_replicas, expert_ranks
from megatron_rl.layout.ranks import expert_tensor_size
from megatron_rl.models.architecture import Architecture, Kind
from megatron_rl.models.mlp_kinds import DenseMLP, Experts
from megatron_rl.runtime.errors import counted


def conflicts(config: Config, architecture: Architecture | None) -> Iterator[Finding]:
    yield from layout_conflicts(config.parallel, architecture)
    yield from _algorithm_conflicts(config, architecture)
    yield from _trainer_conflicts(config, architecture)
    yield from method_conflicts(config, architecture)
    yield from task_conflicts(config, architecture)
    if config.needs_servers:
        yield from _server_conflicts(config, architecture)
    if (
        config.rollout.dump
        and config.rollout.replay
        and Path(config.rollout.replay).resolve() == Path(config.run.dir, "rollouts.jsonl").resolve()
    ):
        yield Finding("rollout.dump run.dir", "would overwrite the file being replayed; choose another run.dir")


def evaluation_conflicts(config: Config, architecture: Architecture | None) -> Iterator[Finding]:
    """For `megatron-rl eval`, which trains nothing."""
    if config.data.supervised:
        why = "this config has no reward; give an RL config, and name the supervised run's weights with --model"
        yield Finding("data.supervised", why)
    elif config.data.eval is None:
        yield Finding("data.eval", "is required, since it holds the prompts to score")
    else:
        yield from sampling_conflicts(config, architecture)
        yield from _server_conflicts(config, architecture)


def cautions(config: Config) -> Iterator[str]:
    """Settings that are allowed but often regretted."""
    rollout = config.rollout
    algorithm = config.algorithm
    yield from _train_cautions(config.train)
    if config.needs_servers:
        yield from sampling_cautions(config)
    if not config.kind.samples:
        return
    if config.run.epochs and (rollout.drop_tied_groups or rollout.oversample):
        yield "run.epochs counts only the prompts that are trained, so with dropped ones the data is passed more often"
    if leaves_staleness_uncorrected(config) and not algorithm.correction.active:
        yield (
            "algorithm.correction.max_weight is null, so nothing corrects for the stale samples of "
            "rollout.max_staleness; remove that key, or set algorithm.old_logprobs: rollout"
        )
    if algorithm.distillation.teacher and rollout.temperature != 1:
        yield "the teacher's logprobs are at temperature 1, and are compared with the policy's at rollout.temperature"
    if rollout.top_p < 1 or rollout.top_k:
        yield "rollout.top_p and rollout.top_k bias the gradient: logprobs describe the untruncated distribution"


def _train_cautions(train: TrainConfig) -> Iterator[str]:
    if train.recompute == "none" and train.recompute_layers:
        yield "train.recompute_layers has no effect without train.recompute; set that to full, or this to null"
    if train.recompute == "none" and not train.keep_attention:
        yield "train.keep_attention has no effect without train.recompute; set that to full, or this to true"
    if set(train.avoid_kernels) - {"flash_attention_4", "cudnn_attention"}:
        yield "with these train.avoid_kernels, plain torch takes more memory and time than `check` and `plan` estimate"


def colocation_conflicts(config: Config) -> Iterator[Finding]:
    why = "conflicts with colocated mode (rollout.colocate), where servers and trainer take turns"
    if config.rollout.max_staleness:
        yield Finding("rollout.max_staleness", f"{why}; set it to 0, or leave some GPUs to the servers")
    if config.rollout.keep_cache and not keeps_cache_for_routes(config):  # which ends with the staleness
        yield Finding("rollout.keep_cache", f"{why} and the cache is released; set it to false")
    if config.rollout.servers:
        yield Finding("rollout.servers", f"{why} on servers that the job starts; remove one of the two")
    if config.critic.offload is False:
        yield Finding("critic.offload", f"{why} and the critic must leave the GPUs too; remove it")


def rank_conflicts(parallel: ParallelConfig, ranks: int) -> Iterator[Finding]:
    tensor = parallel.tensor
    pipeline = parallel.pipeline
    expert = parallel.expert
    sizes = "parallel.tensor parallel.pipeline parallel.context"
    if ranks % parallel.ranks_per_replica:
        yield Finding(
            f"parallel {sizes}",
            f"tensor {tensor} × pipeline {pipeline} × context {parallel.context} = {parallel.ranks_per_replica} "
            f"does not divide the {ranks} ranks; change these or the number of ranks",
        )
    elif (ranks // pipeline) % (expert * expert_tensor_size(parallel)):
        yield Finding(f"parallel.expert {sizes}", f"{expert} must divide the {ranks // pipeline} ranks of a stage")


def layout_conflicts(parallel: ParallelConfig, model: Architecture | None) -> Iterator[Finding]:
    tensor = parallel.tensor
    pipeline = parallel.pipeline
    expert = parallel.expert
    if parallel.virtual_pipeline > 1 and pipeline == 1:
        yield Finding("parallel.virtual_pipeline parallel.pipeline", "needs parallel.pipeline above 1")
    if parallel.sequence and tensor == 1:
        yield Finding("parallel.sequence parallel.tensor", "needs parallel.tensor above 1")
    if parallel.overlap_param_gather and parallel.overlap_grad_reduce is False:
        yield Finding("parallel.overlap_param_gather parallel.overlap_grad_reduce", "needs overlap_grad_reduce too")
    if model is None:
        return
    if problem := _tensor_problem(tensor, model):
        yield Finding("parallel.tensor", problem)
    if pipeline * parallel.virtual_pipeline > (layers := len(model.layers)):
        yield Finding("parallel.pipeline", f"times virtual_pipeline must not exceed the model's {layers} layers")
    if expert > 1 and not model.experts:
        yield Finding("parallel.expert", f"must be 1, since this {model.family} model has no experts")
    elif model.experts and model.experts.count % expert:
        yield Finding("parallel.expert", f"{expert} must divide the model's {model.experts.count} experts")


def adam_conflicts(adam: AdamConfig, device: str) -> Iterator[Finding]:
    if adam.moments_dtype == "float32":
        return
    key = "optimizer.moments_dtype"
    if adam.offload:
        why = "has no effect with optimizer.offload, which keeps float32 moments"
        yield Finding(f"{key} optimizer.offload", f"{why}; remove one")
    if device == "cpu":
        yield Finding(f"{key} run.device", "bfloat16 needs Transformer Engine's AdamW on CUDA; use float32")
    if max(adam.betas) > 0.99:  # rounding to bfloat16 undoes a change of up to 0.4%
        why = "bfloat16 rounds away much or all of a moment's decay when optimizer.betas exceed 0.99"
        yield Finding(f"{key} optimizer.betas", f"{why}; lower them, or use float32")


def _tensor_problem(size: int, model: Architecture) -> str | None:
    def divides(ranks: int) -> bool:
        return all(kind.divides_over(ranks) for kind in model.kinds)

    if divides(size):
        return None
    possible = [ranks for ranks in range(1, model.attention.heads + 1) if divides(ranks)]
    return f"{size} does not divide the model's {' and '.join(map(str, model.kinds))}; use one of {possible}"


def _algorithm_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    algorithm = config.algorithm
    correction = config.algorithm.correction
    for key, message in (loss_problems_found := list(loss_problems(algorithm.loss_fn, algorithm.loss_fn_config))):
        yield Finding(f"algorithm.{key} algorithm.loss_fn", message)
    for key, message in advantage_problems(algorithm):
        yield Finding(f"algorithm.{key} algorithm.advantage algorithm.advantage_config", message)
    if algorithm.reference and not loss_problems_found and not takes_reference(algorithm):
        needs = "algorithm.kl_penalty_coef or a loss that takes ref_logprobs"
        yield from unused("algorithm", algorithm, "reference", needs, "algorithm.kl_penalty_coef algorithm.loss_fn")
    if algorithm.advantage not in ("trloo", "gae"):
        yield from unused("algorithm", algorithm, "gamma", "algorithm.advantage: trloo or gae", "algorithm.advantage")
    if algorithm.loss_fn == "cross_entropy":
        yield from unused("algorithm", algorithm, "kl_penalty_coef", "a loss that uses advantages", "")
    if algorithm.replay_routes and model and not model.experts:
        yield Finding(
            "algorithm.replay_routes", f"has no effect, since this {model.family} model has no experts; remove it"
        )
    if keeps_cache_for_routes(config) and not config.rollout.keep_cache:
        yield Finding(
            "rollout.keep_cache algorithm.replay_routes rollout.max_staleness",
            "must be true with algorithm.replay_routes and rollout.max_staleness, or a sync replaces the routes of "
            "the responses in flight with those of the new weights; remove the key",
        )
    bounds = {name: getattr(correction, name) for name in ("reject_level", "reject_low", "reject_high")}
    missing = [name for name, value in bounds.items() if value is None]
    if 0 < len(missing) < len(bounds):
        keys = " ".join(f"algorithm.correction.{name}" for name in missing)
        yield Finding(keys, f"reject_level, reject_low and reject_high go together; set {' and '.join(missing)}")
    if correction.active and algorithm.old_logprobs == "rollout":
        yield Finding(
            "algorithm.correction algorithm.old_logprobs",
            "has no effect with old_logprobs: rollout, where the ratio already covers the mismatch; remove one",
        )


def _trainer_conflicts(config: Config, architecture: Architecture | None) -> Iterator[Finding]:
    model = config.model
    optimizer = config.optimizer
    if model.fp8 and (model.dtype != "bfloat16" or model.layers == "local" or config.run.device == "cpu"):
        yield Finding("model.fp8 model.dtype", "needs bfloat16 and Transformer Engine's layers on CUDA")
    if model.fp8 and architecture and architecture.delta_net:
        why = "whose decay rates come from the same matrix product as its values, and need more precision"
        yield Finding("model.fp8", f"is not implemented for a gated delta net, {why}; set it to false")
    if model.layers == "transformer_engine" and config.run.device == "cpu":
        yield Finding("model.layers run.device", "Transformer Engine needs CUDA; use auto or local")
    yield from adam_conflicts(optimizer, config.run.device)
    if optimizer.schedule == "constant":
        needs = "a linear or cosine optimizer.schedule"
        yield from unused("optimizer", optimizer, "decay_steps min_lr", needs, "optimizer.schedule")
    if config.run.epochs is None:  # otherwise the steps are known only when the data has been read
        yield from warmup_conflicts(config)
    if not config.checkpoint.keep_best:
        yield from unused("checkpoint", config.checkpoint, "best_is", "checkpoint.keep_best", "checkpoint.keep_best")
    if not config.tracking.wandb_project:
        yield from unused("tracking", config.tracking, "wandb_group wandb_name", *["tracking.wandb_project"] * 2)
    if optimizer.min_lr > optimizer.lr:
        yield Finding("optimizer.min_lr optimizer.lr", "must not exceed optimizer.lr")


def warmup_conflicts(config: Config) -> Iterator[Finding]:
    optimizer = config.optimizer
    if optimizer.schedule != "constant" and optimizer.warmup_steps >= (optimizer.decay_steps or config.run.steps):
        keys = "optimizer.warmup_steps optimizer.decay_steps run.steps"
        yield Finding(keys, f"must be below optimizer.decay_steps, which is run.steps ({config.run.steps}) by default")
    if config.algorithm.has_critic and config.critic.warmup_steps >= config.run.steps:
        steps = counted(config.run.steps, "step")
        yield Finding(
            "critic.warmup_steps run.steps", f"must be below the run's {steps}, or the policy is never trained"
        )


def _server_conflicts(config: Config, model: Architecture | None) -> Iterator[Finding]:
    rollout = config.rollout
    server = config.server
    if rollout.colocate:
        yield from colocation_conflicts(config)
    elif rollout.keep_cache and not rollout.max_staleness:
        yield Finding("rollout.keep_cache rollout.max_staleness", "needs rollout.max_staleness above 0")
    for index, url in enumerate(rollout.servers):
        if not _is_server_url(url):
            yield Finding("rollout.servers", f"entry {index + 1} must look like http://host:port, with no password")
    if not all(map(_is_server_url, config.algorithm.distillation.urls)):
        yield Finding(
            "algorithm.distillation.teacher", "must be one model, or URLs like http://host:port with no password"
        )
    if len({url.rstrip("/") for url in rollout.servers}) < len(rollout.servers):
        yield Finding("rollout.servers", "names a server twice; list each once")
    if isinstance(server.tensor, list) and server.count not in (None, len(server.tensor)):
        yield Finding("server.count server.tensor", f"must match the {len(server.tensor)} sizes in server.tensor")
    if config.parallel.expert == 1 or config.sync.method == "folder":
        needs = "parallel.expert above 1 and sync.method: broadcast"
        yield from unused("sync", config.sync, "senders_per_stage", needs, "parallel.expert sync.method")
    if isinstance(server.tensor, list) and server.nodes not in (None, 1):
        yield Finding("server.nodes server.tensor", "needs servers of one size; give server.tensor as a number")
    for size in set(server.tensor if isinstance(server.tensor, list) else [server.tensor]):
        yield from server_size_conflicts(size, server.args, model)
    yield from flag_conflicts(config, model)


def server_size_conflicts(size: int, arguments: Arguments, model: Architecture | None) -> Iterator[Finding]:
    if model is None:
        return
    replicas = attention_replicas(arguments)
    experts = expert_ranks(arguments)
    if size % replicas or size % experts:
        yield Finding("server.args server.tensor", f"--attn-dp-size and --ep-size must divide server.tensor ({size})")
    elif experts > 1 and (not model.experts or model.experts.count % experts):
        count = model.experts.count if model.experts else 0
        yield Finding("server.args", f"--ep-size {experts} must divide the model's {count} experts, or be left out")
    elif not all(kind.divides_over(size // _server_groups(kind, replicas, experts)) for kind in model.kinds):
        yield Finding("server.tensor server.args", _tensor_problem(size, model) or f"{size} does not divide the model")


def _server_groups(kind: Kind, attention_replicas: int, expert_ranks: int) -> int:
    """A server divides this kind's weights only within each of so many groups of its ranks."""
    return expert_ranks if isinstance(kind, Experts) else 1 if isinstance(kind, DenseMLP) else attention_replicas


def _is_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and "@" not in url
            and not parts.query
        )
    except ValueError:
        return False
