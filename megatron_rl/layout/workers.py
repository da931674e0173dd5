"""How many helper processes a job's work gets on this node."""

import os

from megatron_rl.config.schema import Config

TOKENS_FOR_A_WORKER = 10**6  # about a second of reading or writing JSON, and less is not worth a process
MOST_WORKERS = 32
USUAL_AGENT_CALLS = 16


def episodes_per_step(config: Config) -> int:
    return config.rollout.prompts_per_step * config.rollout.samples_per_prompt


def usual_response_limit(config: Config) -> int:
    """Of all an episode's turns. An agent's limit of calls only guards against a loop, and is seldom reached."""
    turns = config.environment.max_turns
    if config.environment.agent:
        turns = min(turns, USUAL_AGENT_CALLS)
    tokens = config.rollout.max_new_tokens * turns
    return min(tokens, config.rollout.max_context_tokens or tokens)


def rollout_workers(config: Config) -> int:
    """For replies, and again for the dump. With none, the process that has the data does the work itself."""
    if config.rollout.workers is not None:
        return config.rollout.workers
    tokens = episodes_per_step(config) * usual_response_limit(config)
    workers = min(tokens // TOKENS_FOR_A_WORKER, _share_of_the_cores())
    return workers if workers > 1 else 0  # a single one only moves the work


def plain_reward_workers(episodes: int, nodes: int = 1) -> int:
    """For a reward that is not async. A worker that gets only a few calls in a step is not worth its imports."""
    return max(min(nodes * max(_share_of_the_cores(), 1), episodes // 8), 2)


def _share_of_the_cores() -> int:
    """A quarter, since ranks, servers, rewards and replies all want some."""
    return min(len(os.sched_getaffinity(0)) // 4, MOST_WORKERS)
