"""Under the Tinker API, batches come from clients. tinker/backend.py replaces the loop, so this only checks."""

import importlib.util

from megatron_rl.feeds.feed import Feed, Inputs


class TinkerFeed(Feed):
    @classmethod
    def inspect(cls, inputs: Inputs) -> None:
        config = inputs.inspection.config
        if not importlib.util.find_spec("tinker"):
            inputs.inspection.report("tinker.enabled", "needs the tinker package; install the tinker extra")
        lora = config.model.lora
        clients = f"up to {config.tinker.max_models} models of rank {lora.rank} or less" if lora else "one whole model"
        inputs.facts.append(("tinker", f"{clients}, at {config.tinker.host} on port {config.tinker.port}"))


FEED = TinkerFeed
