"""Reads a server's reply to a request for a generation. It needs no connection, so any process can do it."""

import base64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from megatron_rl.data.routes import ROUTES, checked_routes
from megatron_rl.data.values import LOGPROB_ROUNDING, token_ids
from megatron_rl.models.architecture import Architecture
from megatron_rl.runtime.errors import InputError, RunError, excerpt

RETURN_ROUTES_FLAG = "--enable-return-routed-experts"


class Aborted(RunError):
    """The server has dropped the request, and is sound."""


class BadReply(RunError):
    """The reply cannot be right, so the server is no longer to be trusted."""


class Reply(NamedTuple):
    data: bytes
    server: str
    label: str  # which begins the name of every weight version of this launch
    oldest_version: int  # that the server may have answered from
    routed_prompt: int | None  # the prompt's length, if routes were asked for
    is_of_an_adapter: bool = False  # whose name in the request fixes the version, while the server's own never changes


@dataclass
class Generation:
    tokens: np.ndarray
    columns: dict[str, np.ndarray]  # one value for each token
    truncated: bool
    version: int  # of the oldest weights that produced a token
    server: str
    input_columns: dict[str, np.ndarray] = field(default_factory=dict)  # for the prompt and all tokens but the last
    texts: tuple[str, str] | None = None  # as `Chat.decode_response` gives them, if the reader has a tokenizer


def read_reply(reply: Reply, model: Architecture) -> Generation:
    try:
        meta = from_json(reply.data)["meta_info"]  # twice as fast as json on long lists of floats
        generation = _generation(meta, reply, model.vocab_size)
    except InputError as error:
        raise BadReply(str(error)) from None
    except (KeyError, IndexError, TypeError, AttributeError, ValueError):
        raise BadReply(f"its reply is not SGLang's: {excerpt(reply.data)}") from None
    if reply.routed_prompt is not None:
        positions = reply.routed_prompt + len(generation.tokens) - 1
        generation.input_columns[ROUTES] = read_routes(meta, positions, model, reply.server)
    return generation


def _generation(meta: dict[str, Any], reply: Reply, vocab_size: int) -> Generation:
    rows = meta.get("output_token_logprobs")
    finish = meta["finish_reason"]["type"]
    if finish not in ("stop", "length") or not rows:
        raise Aborted(f"{reply.server} aborted it")
    logprobs = np.array([row[0] for row in rows], dtype=np.float32)
    _require_logprobs(logprobs)
    tokens = token_ids([row[1] for row in rows], "its reply", vocab_size)
    names = [span["version"] for span in meta.get("weight_versions") or []] or [meta.get("weight_version")]
    version = reply.oldest_version
    if not reply.is_of_an_adapter:
        version = min(_version_named(str(name), reply.label) for name in names)
    if version < reply.oldest_version:
        raise InputError(f"it answered from other weights than version '{reply.label}-{reply.oldest_version}'")
    return Generation(tokens, {"sampler_logprobs": logprobs}, finish == "length", version, reply.server)


def _require_logprobs(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise BadReply("its logprobs are not finite")
    if (values > LOGPROB_ROUNDING).any():
        raise BadReply(f"it gives a positive logprob, {values.max():.3g}, which no probability has")


def _version_named(name: str, own_label: str) -> int:
    """Gives -1 for weights that are not this launch's."""
    label, _, version = name.rpartition("-")
    return int(version) if label == own_label else -1


def read_scores(data: bytes, tokens: list[int], vocab_size: int) -> np.ndarray:
    """The logprobs of the last tokens of a prompt, which must be these."""
    try:
        meta = from_json(data)["meta_info"]
        if meta["finish_reason"]["type"] == "abort":
            raise Aborted("the server aborted it")
        rows = meta["input_token_logprobs"][-len(tokens) :]
        logprobs = np.array([row[0] for row in rows], dtype=np.float32)
        scored = [row[1] for row in rows]
    except (KeyError, IndexError, TypeError, AttributeError, ValueError):
        raise BadReply(f"its reply is not SGLang's: {excerpt(data)}") from None
    # SGLang scores the vocabulary's last id rightly, but names it 0, as it does the placeholders of images.
    # A teacher's vocabulary may end later than the policy's.
    if scored not in (tokens, [0 if token >= vocab_size - 1 else token for token in tokens]):
        raise BadReply("its logprobs are those of other tokens")
    _require_logprobs(logprobs)
    return logprobs


def read_routes(meta: dict[str, Any], positions: int, model: Architecture, server: str) -> np.ndarray:
    """The experts that it chose. A fault here lies in how the server was started, and so ends the run."""
    if not meta.get("routed_experts"):
        raise RunError(
            f"{server} returns no routed experts, which algorithm.replay_routes needs. Start it with "
            f"{RETURN_ROUTES_FLAG}, as `megatron-rl serve` does for this config, "
            "or set algorithm.replay_routes to false"
        )
    try:
        values = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32)
        by_layer = values.reshape(positions, len(model.layers), -1)
        if len(model.expert_layers) < len(model.layers):  # SGLang fills the dense layers' rows with zeros
            by_layer = by_layer[:, model.expert_layers]
        return checked_routes(by_layer, "its reply", model)
    except (TypeError, ValueError) as error:
        raise RunError(
            f"{server} returns routed experts that do not fit model.path ({error}). Check that it serves this model, "
            "and that its --moe-runner-backend records the experts, or set algorithm.replay_routes to false"
        ) from None
