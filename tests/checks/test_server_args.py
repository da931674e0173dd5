"""`megatron-rl check` on `server.args`: SGLang's own parser, and the flags that a job cannot work with."""

import json
import sys

import pytest

from megatron_rl.cli import main
from megatron_rl.job.preflight import preflight
from megatron_rl.runtime.errors import InputError
from tests.helpers.support import write_lines, write_script


@pytest.fixture
def refusal(live_config):
    """refusal(flags, changes) gives what is refused without a look at the data or at SGLang, or else nothing."""

    def run(flags, *changes):
        try:
            preflight(live_config({"server": {"args": flags}}, *changes), [], 1, read_data=False)
        except InputError as error:
            return str(error)
        return ""

    return run


@pytest.fixture
def check(live_config, capsys):
    def run(flags, *changes):
        status = main(["check", str(live_config({"server": {"args": flags}}, *changes)), "--no-trial"])
        return status, "".join(capsys.readouterr())

    return run


def test_every_misspelt_flag_stray_word_and_missing_draft_is_named(check, tmp_path):
    (file := tmp_path / "flags.yaml").write_text("schedule_policy: fcfs")
    flags = ["--chunked-prefil-size", 512, "--enable-metrics", "true", "--config", file]
    status, output = check([*flags, "--speculative-algorithm", "EAGLE3", "--speculative-draft-model", tmp_path / "no"])
    assert status == 2 and "4 problems" in output, output
    assert "no flag --chunked-prefil-size; did you mean --chunked-prefill-size?" in output
    assert "did you mean --schedule-policy?" in output and "true after --enable-metrics" in output
    assert f"--speculative-draft-model-path: {tmp_path}/no is not a folder" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--attention-backend", "trition"], ["--attention-backend", "invalid choice", "triton"]),
        (["--enable-dp-attention"], ["was removed", "use --attn-dp-size"]),
        (["--page-size", "large"], ["--page-size", "invalid int"]),
        (["--context-length", "1.5Ki"], ["--context-length", "Decimals"]),
    ],
)
def test_choices_and_types_are_sglangs_own(flags, words, check):
    command = ["env", sys.executable, "-m", "sglang.launch_server"]
    status, output = check(flags, {"server": {"command": command}})
    assert status == 2 and [word for word in words if word not in output] == [], output


def test_a_users_own_launcher_is_not_run_and_may_take_other_flags(check, tmp_path):
    command = [write_script(tmp_path / "launcher", f"touch {tmp_path}/ran")]
    status, output = check(["--mine"], {"server": {"command": command}})
    assert status == 0 and "could not be asked" in output and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "line",
    [
        "--quantization fp8",
        "--quantization=awq",
        "--modelopt-q fp8",
        "--load-format bitsandbytes",
        "--dtype float16",
        '--json-model-override-args {"rope_theta":1}',
        '--preferred-sampling-params {"min_p":0.1}',
        "--speculative-accept-threshold-acc 0.5",
        "--speculative-algorithm EAGLE",
        "--enable-watermark",
        "--lora-paths other",
        "--hicache-storage-backend file",
        "--weight-cache-mode client",
        "--disaggregation-mode prefill",
        "--delete-ckpt-after-loading",
        "--config missing.yaml",
        "--context-length 6",
        "--context-length 1M",
        "--max-total-tokens 6",
    ],
)
def test_a_flag_that_breaks_the_sync_or_the_samples_is_refused(line, refusal):
    assert f"server.args: {line.split()[0].partition('=')[0]}" in refusal(line.split())


def test_their_harmless_values_and_neighbours_pass(refusal):
    line = "--quantization unquant --dtype float --load-format dummy --speculative-accept-threshold-acc 1.0"
    line += " --speculative-algorithm ngram --kv-cache-dtype fp8_e4m3 --enable-hierarchical-cache --context-length 0.1k"
    assert refusal(line.split()) == ""


@pytest.mark.parametrize("changes", [{"model": {"lora": {}}}, {"sync": {"method": "folder"}}])
def test_dummy_weights_are_refused_where_no_sync_replaces_them(changes, refusal):
    assert "random weights" in refusal(["--load-format", "dummy"], changes)


@pytest.mark.parametrize(
    ("values", "words"),
    [({"quantization": "fp8"}, "--quantization"), ({"context-length": 6}, "cut off"), ({"attn-dp-size": 2}, "divide")],
)
def test_the_flags_of_a_config_file_count_too(values, words, refusal, tmp_path):
    (file := tmp_path / "flags.yaml").write_text(json.dumps(values | {"enable-watermark": False}))
    assert "1 problem:" in (message := refusal(["--config", file])) and words in message
    assert "ignores a file" in refusal([f"--config={file}"])


def test_the_servers_context_must_hold_the_longest_sequence_that_the_config_allows(refusal):
    flags, limit = ["--context-length", 64], {"data": {"max_prompt_tokens": 58}}
    assert refusal(flags, limit) == ""
    assert "65 tokens" in refusal(flags, limit, {"rollout": {"max_new_tokens": 7}})
    assert "65 tokens" in refusal(flags, limit, {"data": {"eval": "held.jsonl"}, "eval": {"max_new_tokens": 7}})
    turns = {"reward": {"fn": None, "workers": None}, "environment": {"name": "any:Environment", "max_turns": 3}}
    assert "rollout.max_context_tokens" in refusal(flags, limit, turns)
    assert refusal(flags, limit, turns, {"rollout": {"max_context_tokens": 64}}) == ""


def test_without_a_limit_on_prompts_the_data_decides(check, tmp_path):
    launcher = {"server": {"command": ["true"]}}
    assert check(["--context-length", 64], launcher)[0] == 0
    rows = write_lines(tmp_path / "long.jsonl", [{"prompt": "a" * size, "answer": 1} for size in (1, 70)])
    status, output = check(["--context-length", 64], launcher, {"data": {"train": rows}})
    assert status == 2 and "--context-length leaves 58 tokens" in output
