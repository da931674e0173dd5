"""Calls the reward once for `megatron-rl check`, with the row's own answer as the response."""

import asyncio

from megatron_rl.chat.conversation import Conversation
from megatron_rl.checks.inspection import Inspection
from megatron_rl.config.schema import RewardConfig
from megatron_rl.data.environment import Outcome, Problem
from megatron_rl.rewards.function import MissingRewardKey, RewardCall, RewardFunction
from megatron_rl.rewards.pool import RewardPool
from megatron_rl.runtime.errors import InputError, RunError

LONGEST_TRIAL_SECONDS = 30.0


def try_reward_once(
    inspection: Inspection, reward: RewardFunction, conversation: Conversation, problem: Problem, answer_key: str | None
) -> str:
    """A failure is only a warning, since a judge or a sandbox may be out of this machine's reach."""
    settings = reward.config
    answer = problem.answer
    text = ", ".join(map(str, answer)) if isinstance(answer, list) else "" if answer is None else str(answer)
    if reward.name == "math" and conversation.is_in_reasoning:
        text = conversation.chat.reasoning.closing + text
    tokens = conversation.chat.encode(text.encode(errors="replace").decode())
    call = RewardCall(problem, conversation.response(tokens, truncated=False), answer_key)
    try:
        # The built-in reward needs no worker: it keeps its own time limit.
        outcome = reward.outcome(reward.invoke(call)) if reward.name == "math" else asyncio.run(_score(settings, call))
    except MissingRewardKey as error:
        inspection.report("reward.args", str(error))
        return "none"
    except (InputError, RunError, ValueError) as error:
        inspection.cautions.append(f"the reward fails on the first row:\n{error}")
        return "it fails; see the warning below"
    if reward.name == "math" and outcome.reward != 1:
        inspection.cautions.append("the math reward does not accept the first row's own answer; check data.answer_key")
    config = inspection.config
    for key, name in (("rollout.tie_key", config.rollout.tie_key), ("reward.right_key", config.reward.right_key)):
        if name not in (None, "reward", "score", *outcome.metrics) and not config.reward.group_fn:
            parts = ", ".join(["score", *outcome.metrics])
            inspection.cautions.append(f"{key}: {reward.name} gave no {name} for the first row, only {parts}")
    metrics = "".join(f", {name} {value:g}" for name, value in outcome.metrics.items())
    return f"{outcome.reward}{metrics}, for a response that is just that answer"


async def _score(settings: RewardConfig, call: RewardCall) -> Outcome:
    pool = RewardPool(settings.changed({"workers": 1}))
    try:
        await pool.start()
        return await asyncio.wait_for(pool.score(call), LONGEST_TRIAL_SECONDS)
    except TimeoutError:
        raise RunError(f"it has not answered in {LONGEST_TRIAL_SECONDS:g} s") from None
    finally:
        pool.close()
