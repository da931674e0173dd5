"""Trains a tiny model against a real SGLang server, once for each seed."""

import contextlib
import io
import os

from megatron_rl.benchmarks.synthetic import TINY_CONFIG, write_byte_tokenizer, write_random_model
from tests.helpers.ranks import train_here
from tests.helpers.support import ROOT, running_sglang, write_config, write_lines


def train_seeds(count, overrides, folder):
    os.environ["SGLANG_ADMIN_API_KEY"] = "key-for-the-tests-only"
    write_random_model(model := folder / "model", TINY_CONFIG)
    write_byte_tokenizer(model)
    with running_sglang(model, folder / "server.log") as url:
        settings = {
            "run": {"steps": 30},
            "model": {"path": model},
            "data": {"train": write_lines(folder / "prompts.jsonl", [{"prompt": f"Say {i}"} for i in range(100)])},
            "environment": {"name": f"{ROOT}/tests/helpers/user_code.py:LowTokens"},
            "rollout": {"servers": [url], "prompts_per_step": 8, "samples_per_prompt": 4, "max_new_tokens": 8},
            "algorithm": {"entropy_coef": 0.2},
            "optimizer": {"lr": 0.004},
            "checkpoint": {"every": None},
        }
        for seed in range(count):
            with contextlib.redirect_stdout(io.StringIO()):
                config = write_config(folder / f"seed-{seed}", settings, {"run": {"seed": seed}})
                assert (problem := train_here(config, *overrides)) is None, problem
            yield config.parent / "run"
