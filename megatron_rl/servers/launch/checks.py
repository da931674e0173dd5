"""Whether this machine can start the job's servers: their program, their flags and their draft model."""

from megatron_rl.checks.inspection import Inspection
from megatron_rl.checks.server_flags import DRAFT_FLAG
from megatron_rl.config.server_flags import Arguments, flag_value
from megatron_rl.models.hf.hub import HubUnavailable, model_folder
from megatron_rl.runtime.errors import InputError
from megatron_rl.servers.launch.interpreter import parser_refusals, require_server_program


def inspect_server_launch(inspection: Inspection) -> None:
    server = inspection.config.server
    try:
        require_server_program(server.command)
    except InputError as error:
        inspection.report("server.command", str(error))
        return
    if server.args:
        inspect_flags(inspection, "server.args", server.args)
    if draft := flag_value(server.args, DRAFT_FLAG):
        _inspect_draft(inspection, draft)


def inspect_flags(inspection: Inspection, key: str, flags: Arguments) -> None:
    """By SGLang's own parser."""
    refusals = parser_refusals(inspection.config.server.command or (), flags)
    if refusals is None:
        inspection.cautions.append(
            f"{key}: the servers' SGLang could not be asked here, so a misspelt flag shows only when they start"
        )
    for refusal in refusals or ():
        inspection.report(key, refusal)


def _inspect_draft(inspection: Inspection, draft: str) -> None:
    try:
        if not (model_folder(draft) / "config.json").is_file():
            raise InputError(f"{draft} has no config.json; give a draft model's folder")
    except InputError as error:
        # Where the hub did not give the policy either, it says nothing about the draft.
        if inspection.has_model_files or not isinstance(error, HubUnavailable):
            inspection.report("server.args", f"{DRAFT_FLAG}: {error}")
