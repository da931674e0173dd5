"""Runs steps one after another, each in its own process and for a limited time, whatever became of the last."""

import contextlib
import json
import os
import signal
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_rl.benchmarks.tables import Goal
from megatron_rl.runtime.child_process import ChildProcess, tail
from megatron_rl.runtime.files import replace_file

KEPT_LINES = 80  # of a step's output, for the screen and the JSON. The log has all of it.
PASSED = "passed"
SKIPPED = "skipped"


@dataclass(frozen=True)
class Step:
    name: str
    command: list[str]
    seconds: float
    takes_json: bool = False  # the command is then given `--json FILE`, which it may rewrite as it goes
    reason_to_skip: str | None = None


class Runner:
    def __init__(
        self, file: Path, environment: dict[str, str], seconds: float, patience: float = 1.0, caveat: str | None = None
    ) -> None:
        """`seconds` is for all steps together. A `caveat` says why the figures mean nothing."""
        self.file = file
        self.log = file.with_suffix(".log")
        self.environment = environment
        self.patience = patience
        self.caveat = caveat
        self.deadline = time.monotonic() + patience * seconds
        self.records: dict[str, dict[str, Any]] = {}

    def run(self, steps: list[Step]) -> bool:
        """Whether all passed, but for those that had a reason to be skipped."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.records = {step.name: {"status": "not started"} for step in steps}
        for step in steps:
            self._say(f"== {step.name}")
            self._record(step, {"status": "running"})
            self._record(step, self._outcome(step))
            self._say(*self.records[step.name].get("output", []), self._summary(step.name), "")
        self._say("== summary", *map(self._summary, self.records), *self._goals(), f"results are in {self.file}")
        if self.caveat:
            print(f"These figures are meaningless: {self.caveat}.")
        return all(record["status"] in (PASSED, SKIPPED) for record in self.records.values())

    def _outcome(self, step: Step) -> dict[str, Any]:
        started = time.monotonic()
        if step.reason_to_skip:
            return {"status": SKIPPED, "reason": step.reason_to_skip}
        if started >= self.deadline:
            return {"status": "not started", "reason": f"the part ran out of time; run it with --only {step.name}"}
        with tempfile.TemporaryDirectory(prefix="step-") as scratch:
            output = Path(scratch, "output")
            results = Path(scratch, "results.json")
            command = [*step.command, "--json", str(results)] if step.takes_json else step.command
            record = self._execute(command, output, min(started + self.patience * step.seconds, self.deadline))
            with self.log.open("ab") as log:
                log.write(f"== {step.name}\n".encode() + output.read_bytes())
            record |= {"seconds": round(time.monotonic() - started, 1), "command": step.command}
            return record | {"output": tail(output, KEPT_LINES).splitlines(), "results": _read(results)}

    def _execute(self, command: list[str], output: Path, deadline: float) -> dict[str, Any]:
        with output.open("wb") as stream:
            try:
                child = ChildProcess(command, self.environment, stream)
            except OSError as error:
                return {"status": "failed", "reason": str(error)}
        try:
            while child.running and time.monotonic() < deadline:
                time.sleep(0.1)
            timed_out = child.running
        finally:
            for process in _descendants(child.process.pid):  # some have groups of their own, and may hold the card
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
            child.stop()
        status = child.process.returncode
        if timed_out:
            return {"status": "timed out"}
        if status < 0:
            return {"status": "crashed", "reason": signal.strsignal(-status)}
        return {"status": "failed", "reason": f"exit status {status}"} if status else {"status": PASSED}

    def _record(self, step: Step, record: dict[str, Any]) -> None:
        self.records[step.name] = record
        report = {"meaningless_because": self.caveat, "steps": self.records}
        replace_file(self.file, json.dumps(report, indent=1) + "\n")

    def _summary(self, name: str) -> str:
        record = self.records[name]
        seconds = f" after {record['seconds']:.0f} s" if "seconds" in record else ""
        reason = f" ({record['reason']})" if "reason" in record else ""
        return f"{name}: {record['status']}{seconds}{reason}"

    def _goals(self) -> list[str]:
        tables = [table for record in self.records.values() for table in record.get("results", {}).get("tables", [])]
        return [str(Goal(**goal)) for table in tables for goal in table["goals"]]

    def _say(self, *lines: str) -> None:
        """Every line carries the mark, so that none can be quoted without it."""
        for line in lines:
            print(f"[meaningless] {line}" if self.caveat and line else line, flush=True)


def _descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for process in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # it has ended meanwhile
            after_name = Path("/proc", process, "stat").read_bytes().rpartition(b")")[2]
            children.setdefault(int(after_name.split()[1]), []).append(int(process))
    found = [ancestor]
    for parent in found:
        found += children.pop(parent, [])
    return found[1:]


def _read(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_text())
    except (OSError, ValueError):  # the step wrote none, or was stopped while it wrote
        return {}
