"""A default LoRA run of a real model in bfloat16, against real SGLang: how much of what it learnt is in use?

The trained change is that of the responses' logprobs as the trainer computes them, with and without the final adapter.
A policy keeps the share by which its own change points the same way. Those of the float32 change are printed too.
"""

import os
import re
import subprocess
import sys

import numpy as np
import peft
import psutil
import pytest
import requests
import torch

from megatron_rl import Policy, Sample
from megatron_rl.models.hf.hub import download_model
from tests.helpers import reference
from tests.helpers.support import REAL_MODEL, ROOT, Launch, read_lines, wait_until, write_config

REWARD = """
import os, time

def hold(response, gate):
    open(gate + ".reached", "w").close()
    while os.path.exists(gate):
        time.sleep(0.2)
    return 0.0
"""


def served_logprobs(parent, turns):
    """From the server below that process: without an adapter, and with the newest if it has one."""
    commands = [" ".join(process.cmdline()) for process in psutil.Process(parent).children(recursive=True)]
    url = "http://127.0.0.1:" + re.search(r"sglang_cpu .*?--port (\d+)", "\n".join(commands))[1]
    session = requests.Session()
    session.trust_env, session.headers["Authorization"] = False, f"Bearer {os.environ['SGLANG_ADMIN_API_KEY']}"
    adapters = sorted(
        own["id"] for own in session.get(f"{url}/v1/models").json()["data"] if own["id"].startswith("step")
    )

    def score(turn, adapter):
        body = {"input_ids": turn["prompt"] + turn["response"], "sampling_params": {"max_new_tokens": 0}}
        body |= {"return_logprob": True, "logprob_start_len": len(turn["prompt"]) - 1, "lora_path": adapter}
        rows = session.post(f"{url}/generate", json=body).json()["meta_info"]["input_token_logprobs"]
        return [row[0] for row in rows[-len(turn["response"]) :]]

    return [np.concatenate([score(turn, adapter) for turn in turns]) for adapter in (None, *adapters[-1:])]


def trainers_logprobs(turns, lora):
    policy = Policy(REAL_MODEL, dtype="bfloat16", device="cpu", lora=lora)
    try:
        return np.concatenate(policy.logprobs([Sample(turn["prompt"], turn["response"]) for turn in turns]))
    finally:
        policy.close()


@pytest.mark.extended
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("colocate", [True, False])
def test_served_evaluated_and_exported_policies_keep_the_trained_change(colocate, ranks, tmp_path):
    run, gate, reached = tmp_path / "run", tmp_path / "gate", tmp_path / "gate.reached"
    (tmp_path / "hold.py").write_text(REWARD)
    held_out = {"path": "examples/arithmetic/eval.jsonl", "reward": f"{tmp_path}/hold.py:hold"}
    changes = {
        "extends": ROOT / "configs/lora.yaml",
        "run": {"steps": 3},
        "model": {"dtype": "bfloat16"},
        "data": {"eval": held_out | {"reward_args": {"gate": gate}}},
        "reward": {"timeout_seconds": 1800},
        "rollout": {"colocate": colocate, "dump": True, "prompts_per_step": 2},
        "eval": {"before_training": False, "max_prompts": 1},
    }
    config = write_config(tmp_path, changes)

    def while_it_evaluates(process):
        wait_until(lambda: reached.exists() or process.poll() is not None, 3000, poll=0.5)
        lines = read_lines(run / "rollouts.jsonl")
        turns = list(
            {str((turn["prompt"], turn["response"])): turn for line in lines for turn in line["turns"]}.values()
        )
        logprobs = served_logprobs(process.pid, turns)
        gate.unlink()
        assert process.wait(600) == 0
        reached.unlink()
        gate.touch()
        return turns, logprobs

    def evaluated(model):
        command = [sys.executable, "-m", "megatron_rl.cli", "eval", config, "--model", model]
        with subprocess.Popen(command, cwd=ROOT) as process:
            try:
                return while_it_evaluates(process)[1][-1]
            finally:
                process.kill()

    gate.touch()
    with Launch(config) as job:
        turns, (frozen, served) = while_it_evaluates(job.process)
    policies = {"served": served, "evaluated": evaluated(run), "exported": evaluated(run / "hf")}

    def exact(model):
        with torch.no_grad():
            return np.concatenate([reference.score(model, own["prompt"], own["response"], 1.0)[0] for own in turns])

    start = exact(model := reference.load(download_model(REAL_MODEL)))
    in_float32 = exact(peft.PeftModel.from_pretrained(model, run / "adapter")) - start
    before, after = (ranks(1).run(trainers_logprobs, turns, lora)[0] for lora in ({}, {"init": str(run / "adapter")}))
    changes = {name: logprobs - frozen for name, logprobs in policies.items()} | {"trainer": after - before}

    def shares_of(whole):
        return {name: round(float(change @ whole / (whole @ whole)), 3) for name, change in changes.items()}

    print(f"{len(start)} tokens changed by {in_float32.std():.3f} in float32, of which {shares_of(in_float32)}")
    print(f"of the trainer's change, {shares_of(changes['trainer'])}")
    assert min(shares_of(changes["trainer"]).values()) >= 0.9
