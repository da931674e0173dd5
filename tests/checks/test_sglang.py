"""What the checks believe of SGLang, against its whole parser and its resolver."""

import inspect
import json
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest import mock

import pytest

from megatron_rl.config import server_flags
from megatron_rl.models.families import parse_architecture
from megatron_rl.models.hf.published import PUBLISHED_CONFIGS
from megatron_rl.planning.server_memory import default_fraction
from megatron_rl.servers.launch import sglang_parser
from tests.helpers.support import ROOT

H100_MIB, H200_MIB = 81559, 143771
SERVERS = [  # the model, a card's MiB, server.tensor and server.args
    ("Qwen/Qwen3-8B", H100_MIB, 1, ""),
    ("Qwen/Qwen3-32B", H200_MIB, 8, "--chunked-prefill-size 2048"),
    ("Qwen/Qwen3-8B", 40960, 2, "--cuda-graph-max-bs-decode 400"),
    ("Qwen/Qwen3-8B", 183359, 4, "--disable-prefill-cuda-graph"),
    ("Qwen/Qwen3-8B", H100_MIB, 2, "--chunked-prefill-size -1 --disable-decode-cuda-graph"),
    ("Qwen/Qwen3-235B-A22B", H100_MIB, 8, "--attn-dp-size 4 --ep-size 8"),
    ("Qwen/Qwen3-235B-A22B", H100_MIB, 8, "--attn-dp-size 4 --max-running-requests 512"),
    ("Qwen/Qwen3.5-4B", H100_MIB, 1, ""),
    ("deepseek-ai/DeepSeek-V3", H200_MIB, 16, "--attn-dp-size 8 --ep-size 16"),
    ("deepseek-ai/DeepSeek-V3", H100_MIB, 32, "--attn-dp-size 8"),
]


def described(parser):
    return {
        "/".join(action.option_strings): [
            type(action).__name__,
            action.nargs,
            getattr(action.type, "__qualname__", None),
            sorted(map(str, action.choices or ())),
        ]
        for action in parser._actions
    }


def resolved_fraction(folder, name, card_mib, tensor, flags):

    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.arg_groups.model_override_base import resolved_view
    from sglang.srt.server_args import prepare_server_args
    from transformers.models.auto import modeling_auto as auto

    from megatron_rl.servers.launch.served_model import served_model

    config = PUBLISHED_CONFIGS[name]
    is_multimodal = "text_config" in config
    classes = (
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if is_multimodal else auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    )
    (model := folder / name).mkdir(parents=True, exist_ok=True)
    (model / "config.json").write_text(json.dumps(config | {"architectures": [classes[config["model_type"]]]}))
    served = served_model(model, folder / "run", on_gpu=True)
    own = ["--model-path", str(served.folder), "--dtype", "bfloat16", "--tp-size", str(tensor), *served.flags]
    with mock.patch.object(memory_hook, "get_device_memory_capacity", lambda _: card_mib):
        arguments = prepare_server_args([*own, "--skip-tokenizer-init", *flags.split()])
        arguments.resolve_once()
    return resolved_view(arguments).mem_fraction_static


def print_fractions(folder):
    class MissingKernels(sglang_parser.MockModules):
        def find_spec(self, name, *_):
            return ModuleSpec(name, self) if name.partition(".")[0] == "sgl_kernel" else None

    sys.meta_path.append(MissingKernels())
    print(json.dumps([resolved_fraction(Path(folder), *server) for server in SERVERS]))


def printed_by(program, *arguments):
    return json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments], cwd=ROOT).splitlines()[-1])


def parser_of_sglang(quick):
    source = Path(sglang_parser.__file__).read_text().partition("if __name__")[0] + inspect.getsource(described)
    return printed_by(f"{source}print(json.dumps(described(build_parser({quick}))))")


@pytest.mark.extended
def test_the_memory_fraction_is_sglangs(tmp_path):
    program = "import sys; from tests.null_cuda import library; library.install(8); "
    program += "from tests.checks.test_sglang import print_fractions; print_fractions(sys.argv[1])"
    ours = [
        default_fraction(flags.split(), parse_architecture(PUBLISHED_CONFIGS[name]), card_mib / 1024, tensor)
        for name, card_mib, tensor, flags in SERVERS
    ]
    assert ours == printed_by(program, tmp_path)


@pytest.mark.slow
def test_the_parser_is_the_same_without_the_heavy_imports():
    assert parser_of_sglang(quick=True) == parser_of_sglang(quick=False)


@pytest.mark.slow
def test_the_refused_flags_exist_and_no_other_is_taken_for_an_abbreviation_of_one():
    spellings = {flag: names.split("/") for names in parser_of_sglang(quick=True) for flag in names.split("/")}
    refused = {*server_flags.OWN_FLAGS, *server_flags.HARMFUL_FLAGS}
    assert refused <= spellings.keys()
    for flag, same in spellings.items():
        if any(other.startswith(flag) for other in refused):
            assert refused & set(same), flag
    for flag in refused:
        assert all(any(other.startswith(name) for other in refused) for name in spellings[flag]), flag
