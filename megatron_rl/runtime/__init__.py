"""What any part of a job stands on: ranks, child processes, the watchdog, errors and redaction."""
