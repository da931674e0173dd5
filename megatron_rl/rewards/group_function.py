"""Calls `reward.group_fn` on all the episodes of one prompt."""

from dataclasses import dataclass
from typing import Any

from megatron_rl.config.schema import RewardConfig
from megatron_rl.data.environment import Messages, Outcome
from megatron_rl.rewards.function import RewardCall, RewardFunction, as_outcome
from megatron_rl.runtime.errors import InputError, excerpt


@dataclass
class GroupCall:
    calls: list[RewardCall]  # with each episode's last response
    rewards: list[float]  # that the episodes have earned so far
    conversations: list[Messages]


class GroupRewardFunction(RewardFunction):
    """Takes a GroupCall where a reward takes a RewardCall. The other trainers' lists then hold the whole group."""

    def __init__(self, config: RewardConfig) -> None:
        super().__init__(config.changed({"fn": config.group_fn, "args": config.group_args}))

    def outcomes(self, result: Any, call: GroupCall) -> list[Outcome]:
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(call.calls):
            raise ValueError(
                f"expected a list with a reward for each of {len(call.calls)} responses: {excerpt(result)}"
            )
        return [Outcome(None) if own is None else as_outcome(own, self.reward_key) for own in result]

    def _convention(self, names: list[str]) -> str:
        if {"responses", "conversations"} & set(names):
            return "megatron-rl"
        if {"solution_strs", "completions", "completion_ids"} & set(names) or names[1:2] == ["samples"]:
            return super()._convention(names)
        raise InputError(
            f"{self.name} takes ({', '.join(names)}), which is no whole group; name a parameter `responses`, "
            "or take lists as TRL, verl's batch form and slime's group rewards do"
        )

    def _arguments(self, call: Any) -> tuple[list[Any], dict[str, Any]]:
        if self.convention == "megatron-rl":
            return [], self._own_arguments(call) | self.settings
        each = [RewardFunction._arguments(self, own) for own in call.calls]
        positional, keywords = each[0]
        if self.convention == "slime":
            return [positional[0], [sample for own, _ in each for sample in own[1]]], keywords
        lists = [name for name, value in keywords.items() if isinstance(value, list) and name not in self.settings]
        return [], keywords | {name: [own[name][0] for _, own in each] for name in lists}

    def _own_arguments(self, call: GroupCall) -> dict[str, Any]:
        problem = call.calls[0].problem
        responses = [own.response for own in call.calls]
        offered = {
            "prompt": call.calls[0].prompt,
            "answer": problem.answer,
            "row": problem.row,
            "responses": [response.text for response in responses],
            "response_tokens": [len(response.tokens) for response in responses],
            "truncated": [response.truncated for response in responses],
            "rewards": call.rewards,
            "conversations": call.conversations,
        }
        return {name: value for name, value in offered.items() if self.takes_any or name in self.parameters}
