"""What asynchronous mode gains when generation and training take equal time, against a delaying stand-in."""

import contextlib
import io
import statistics
from collections.abc import Iterator

from megatron_rl.benchmarks.harness import Bench
from megatron_rl.benchmarks.stand_in import StandIns, write_task
from megatron_rl.benchmarks.tables import Table, summarise_times
from megatron_rl.job.job import Job
from megatron_rl.job.loop import train
from megatron_rl.job.preflight import preflight
from megatron_rl.runtime.workers import Worker
from megatron_rl.tracking.runs import read_run

PROMPTS = 4
SAMPLES = 8
WARM_UP_STEPS = 2


def run(bench: Bench) -> Iterator[Table]:
    stand_ins = Worker(StandIns, "the stand-in server")
    urls = stand_ins.call(StandIns.start, 1).result()
    model = {} if bench.small else {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
    sizes = {"prompts_per_step": PROMPTS, "samples_per_prompt": SAMPLES, "max_new_tokens": 8 if bench.small else 256}
    config = write_task(bench.scratch, model, urls, **sizes)

    def steady_times(name: str, staleness: int) -> dict[str, list[float]]:
        folder = bench.scratch / name
        steps = WARM_UP_STEPS + 2 * bench.repeats + 1
        overrides = [f"run.dir={folder}", f"run.steps={steps}", f"rollout.max_staleness={staleness}"]
        with contextlib.redirect_stdout(io.StringIO()):
            train(Job(preflight(config, overrides, 1), bench.world))
        curves = read_run(folder).curves
        # The last step has nothing to sample ahead.
        return {part: list(curves[f"time/{part}"].values())[WARM_UP_STEPS:-1] for part in ("rollout", "train", "step")}

    calibration = steady_times("calibration", 0)
    delay = statistics.median(calibration["train"]) - statistics.median(calibration["rollout"])
    stand_ins.call(StandIns.set_delay, max(delay, 0) / (PROMPTS * SAMPLES)).result()
    synchronous = steady_times("synchronous", 0)
    overlapped = steady_times("overlapped", 1)
    stand_ins.kill()
    rows = {"staleness 1": summarise_times(overlapped["step"]), "staleness 0": summarise_times(synchronous["step"])}
    parts = {f"  its {part}": summarise_times(synchronous[part]) for part in ("rollout", "train")}
    yield Table("overlap: seconds in a step", rows | parts)
