"""An environment for the verifiers package, which knows nothing of megatron-rl."""

from collections.abc import Iterator

import verifiers.v1 as vf


class SumData(vf.TaskData):
    answer: str


class SumTask(vf.Task[SumData]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)


class Sums(vf.Taskset[SumTask]):
    def load(self) -> Iterator[SumTask]:
        for a in range(1, 21):
            yield SumTask(SumData(prompt=f"What is {a} + 7?", answer=str(a + 7)), self.config.task)


__all__ = ["Sums"]
