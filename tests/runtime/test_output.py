"""What leaves a process: no secret, and the cause of a failure even on a full disk."""

import json
import os
import subprocess
import sys

import pytest

from megatron_rl.cli import main
from megatron_rl.config.document import read_document
from megatron_rl.runtime.errors import excerpt, printable
from tests.helpers.stand_ins import standing_in
from tests.helpers.support import Launch, read_lines

SECRET, ARGUMENT = "Hy5Tg7Bn2Mk9Lp4Wq1", "zq81-Hunter-77"
ENVIRONMENT = """
import os
from megatron_rl import Outcome

class Search:
    def __init__(self, problem, team):
        self.team = team

    async def start(self):
        return "Search"

    async def step(self, response):
        print(error := f"401: {self.team} and {os.environ['SEARCH_TOKEN']} expired")
        return Outcome(0.0, error, done=False, texts={"error": error})
"""


@pytest.mark.slow
def test_a_secret_in_feedback_reaches_no_file_and_no_terminal(live_config, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("SEARCH_TOKEN", SECRET)
    (tmp_path / "search.py").write_text(ENVIRONMENT)
    environment = {"name": f"{tmp_path}/search.py:Search", "max_turns": 2, "args": {"team": ARGUMENT}}
    changes = {"environment": environment, "reward": {"fn": None, "workers": None}, "sync": {"method": "folder"}}
    changes |= {"run": {"steps": 1}, "data": {"eval": tmp_path / "prompts.jsonl"}}
    with standing_in() as (_, url):
        config = live_config(changes, {"rollout": {"servers": [url], "max_logprob_gap": 100}})
        with Launch(config) as job:
            assert job.finish() == 0
    run = tmp_path / "run"
    assert main(["report", str(run), "-o", str(run / "report.html")]) == main(["rollouts", str(run)]) == 0
    texts = {file.name: file.read_text(errors="replace") for file in run.rglob("*") if file.is_file()}
    texts["console"] = job.output
    assert SECRET not in capsys.readouterr().out  # `rollouts` decodes the exact ids, and knows its own environment
    assert [name for name, text in texts.items() if SECRET[-7:] in text or ARGUMENT in text] == []
    assert "401: <hidden> and <hidden> expired" in texts["rollout.log"]
    assert "401: <hidden>" in str(read_lines(run / "evaluations/step-1.jsonl")[0]["conversation"])


def test_secrets_are_struck_in_any_spelling_and_other_text_stays(tmp_path, monkeypatch):
    variables = {
        "JUDGE": "zq81Hunter77abcdef0123",
        "DB_PASSWORD": 'sword"fi/sh',
        "SLURM_JOB_NAME": "qwen3-8b-grpo-seed-1",
    }
    variables |= {"DATABASE": "postgresql://test:test@db", "API_KEYS": "k1abcdefghijkl,k2abcdefghijkl"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arguments = {
        "judge_keys": ["hunter2"],
        "tag": "<answer>",
        "metric_key": "accuracy",
        "hook": "http://h/7Zq8Xw7Vu6Ts5Rq4",
    }
    arguments["judge"] = "gpt-4o-mini"
    (tmp_path / "config.yaml").write_text(json.dumps({"reward": {"args": arguments}}))
    read_document(tmp_path / "config.yaml")
    secrets = [
        "zq81Hunter77abcdef0123",
        'sword\\"fi/sh',
        "sword%22fi%2Fsh",
        "hunter2",
        "7Zq8Xw7Vu6Ts5Rq4",
        "sk-" + "a1" * 9,
    ]
    secrets.append("k2abcdefghijkl")
    assert {printable(secret) for secret in secrets} == {"<hidden>"}
    assert printable("OTHER_API_KEY=abc123def") == "OTHER_API_KEY=<hidden>"
    assert "zq81" not in excerpt("x" * 65 + variables["JUDGE"])
    plain = "<answer> accuracy sorted(x, key=len) Bearer bonds runs/qwen3-8b-grpo-seed-1"
    plain += ' latest hf_hub_download gpt-4o-mini connect(password=password) f"Bearer {token}"'
    assert printable(plain) == plain


def test_what_a_reward_prints_during_check_is_struck(live_config, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SEARCH_TOKEN", SECRET)
    shown = "print('key', os.environ['SEARCH_TOKEN'])"
    (tmp_path / "loud.py").write_text(f"import os\n{shown}\ndef reward(response):\n    {shown}\n    return 1\n")
    assert main(["check", str(live_config({"reward": {"fn": f"{tmp_path}/loud.py:reward"}}))]) == 0
    output = "".join(capfd.readouterr())
    assert SECRET not in output and output.count("key <hidden>") == 3


def test_a_full_disk_does_not_hide_the_cause_of_a_failure(tmp_path):
    program = """
from pathlib import Path
from megatron_rl.runtime import watchdog
watchdog.watch_progress(Path("/dev/full"), 100)
with watchdog.ending_the_process():
    print("a line that waits in the buffer")
    Path("/dev/full").write_text("a checkpoint")
"""
    (tmp_path / ".error.json.partial").symlink_to("/dev/full")
    environment = os.environ | {"TORCHELASTIC_ERROR_FILE": str(tmp_path / "error.json")}
    with open("/dev/full", "w") as full:
        result = subprocess.run([sys.executable, "-c", program], stdout=full, stderr=subprocess.PIPE, env=environment)
    assert result.returncode == 1 and not (tmp_path / "error.json").exists()
    assert result.stderr.count(b"Traceback") == 1 and b"The disk is full" in result.stderr
