"""What any part of a job stands on: ranks, child processes, the watchdog, errors, redaction and the log."""

import logging

log = logging.getLogger("megatron_rl")
