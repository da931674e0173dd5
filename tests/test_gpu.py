"""What only a GPU can show. Run them there with: pytest tests/test_gpu.py"""

import subprocess
import sys

import pytest
import torch

from megatron_rl.kernels.attention import check_attention
from support import Launch, metrics
from test_head import head_errors

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("entropy_grad", [False, True])
@pytest.mark.parametrize(
    ("dtype", "float32_logits", "limit"),
    [(torch.float32, False, 2e-5), (torch.bfloat16, True, 1e-2), (torch.bfloat16, False, 0.1)],
)
def test_head(entropy_grad, dtype, float32_logits, limit):
    assert head_errors(5000, 5056, entropy_grad, dtype=dtype, device="cuda", float32_logits=float32_logits) < limit


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_matches_the_cpu(dtype):
    assert check_attention(torch.device("cuda"), dtype, 128, gathers_keys=True) is None


def test_doctor():
    assert subprocess.run([sys.executable, "-m", "megatron_rl.cli", "doctor", "--device", "cuda"]).returncode == 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe"])
def test_a_resumed_run_gives_the_cpus_curve(family, replay_config, tmp_path):
    config = replay_config(
        {"model": {"layers": "local"}, "checkpoint": {"every": 2}, "algorithm": {"kl_penalty_coef": 0.1}}, family
    )
    for overrides in ([f"run.dir={tmp_path / 'cpu'}"], ["run.device=cuda", "run.steps=2"], ["run.device=cuda"]):
        with Launch(config, *overrides) as job:
            assert job.finish() == 0
    assert metrics(tmp_path / "run", "train/grad_norm") == pytest.approx(
        metrics(tmp_path / "cpu", "train/grad_norm"), rel=1e-3
    )
