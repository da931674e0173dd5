"""The ways in which a run can be asked to stop after its current step."""

import signal
from pathlib import Path

from megatron_rl.runtime.world import World


class StopRequests:
    def __init__(self, world: World, run_folder: Path) -> None:
        """Catches SIGTERM from now on."""
        self.world = world
        self.stop_file = run_folder / "STOP"
        self.signalled = False
        signal.signal(signal.SIGTERM, self._on_sigterm)

    def also_on_interrupt(self) -> None:
        """Ctrl-C, which otherwise ends the process at once."""
        signal.signal(signal.SIGINT, self._on_sigterm)

    def reason(self, from_tracking: str | None) -> str | None:
        """Every rank calls this, and all get the same answer."""
        signalled = self.world.any(self.signalled)
        reason = from_tracking or ("SIGTERM arrived" if signalled else None)
        if self.world.is_leader and self.stop_file.exists():
            reason = "the STOP file appeared"
        return self.world.broadcast(reason)

    def clear(self) -> None:
        if self.world.is_leader:
            self.stop_file.unlink(missing_ok=True)

    def _on_sigterm(self, *_: object) -> None:
        self.signalled = True
