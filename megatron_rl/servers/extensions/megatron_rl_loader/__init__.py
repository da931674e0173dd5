"""Runs in every rank of an SGLang server that has `--custom-weight-loader megatron_rl_loader.load`.

A command comes in the payload of /update_weights_from_tensor. SGLang passes no result back and dies of an exception, so
results and failures go to the trainer's store, as JSON. Weights always go through the model's own `load_weights`, which
therefore refreshes whatever it derives from them.
"""

import contextlib
import json
import logging
from typing import Any

import torch

from .link import CLOSED, DONE, FAILURE, Link
from .receiving import receive
from .survey import derived_checksums, survey

_links: dict[str, Link] = {}


def load(model: Any, payload: list[tuple[str, torch.Tensor]]) -> None:
    """The payload's one name is the command. Its tensor holds a round's shards if they are handed over."""
    ((text, handed_over),) = payload
    command = json.loads(text)
    link = None
    try:
        link = _link(command, handed_over.device)
        _run(model, link, command, handed_over)
        link.store.add(DONE, 1)
    except Exception as error:
        logging.getLogger(__name__).exception("megatron-rl's loader failed")
        if link:
            with contextlib.suppress(RuntimeError):  # the job may have ended
                link.store.compare_set(FAILURE, "", f"{command['receiver']} {type(error).__name__}: {error}")
                link.store.set(CLOSED, "")  # or the other ranks would wait for this one
            link.close()


def _link(command: dict[str, Any], device: torch.device) -> Link:
    for label in [label for label, link in _links.items() if link.is_closed]:
        del _links[label]
    label = command["label"]
    if label not in _links:
        _links[label] = Link(command["address"], command["port"], command["seconds"], device)
    return _links[label]


def _run(model: Any, link: Link, command: dict[str, Any], handed_over: torch.Tensor) -> None:
    receiver = command["receiver"]
    match command["action"]:
        case "survey":
            reads, link.derived = survey(model, link.get("tensors"), link.device)
            link.put(f"reads/{receiver}", reads)
        case "derived":
            link.put(f"derived/{receiver}", derived_checksums(model, link.derived))
        case "join":
            link.manifest = link.get(f"manifest/{receiver}")
            if group := command["group"]:
                name, trainer_ranks, size = group
                link.join(name, trainer_ranks + receiver, size)
        case "receive":
            receive(model, link, range(*command["rounds"]), handed_over)
