"""torchrun [...] -m megatron_rl CONFIG.yaml [section.key=value ...]"""

import argparse
import logging
import os
import time
from pathlib import Path

from megatron_rl.config.porting import flag_advice
from megatron_rl.runtime import log, watchdog
from megatron_rl.runtime.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser("torchrun [...] -m megatron_rl", description="Trains a model, or resumes a run.")
    parser.add_argument("config", type=Path, metavar="CONFIG.yaml")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value")
    arguments, rest = parser.parse_known_args()
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}{flag_advice(rest)}")
    with watchdog.ending_the_process():
        run(arguments.config, arguments.overrides)


def run(config_file: Path, overrides: list[str]) -> None:
    from megatron_rl.config.cuda_settings import order_kernel_launches
    from megatron_rl.job.job import Job
    from megatron_rl.job.loop import train
    from megatron_rl.job.preflight import preflight
    from megatron_rl.runtime.world import World
    from megatron_rl.tracking.console import show_log

    leads = os.environ.get("RANK", "0") == "0"
    if leads:
        show_log()
    else:
        log.addHandler(logging.NullHandler())
    try:
        checked = preflight(config_file, overrides, int(os.environ.get("WORLD_SIZE", 1)), read_data=leads)
    except InputError:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(300)  # rank 0 is about to report this and more, and torchrun then ends the others
        raise
    order_kernel_launches(checked.config.parallel)
    world = World.join(checked.config.run.device, checked.config.run.timeout_seconds)
    if world.store is not None and "RANK" in os.environ:
        watchdog.watch_peers(world.store)
    for label, text in checked.facts:
        if not label.startswith("first "):
            log.info(f"{label}: {text}")
    for caution in checked.inspection.cautions:
        log.warning(caution)
    if checked.config.tinker.enabled:
        from megatron_rl.tinker.backend import serve_clients

        serve_clients(checked.config, world)
    else:
        train(Job(checked, world))


if __name__ == "__main__":
    main()
