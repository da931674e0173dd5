import fcntl
import json
import shutil
from pathlib import Path

import pytest

from megatron_rl.cli import main
from ranks import train_here
from support import assert_same_weights, metrics, read_lines, weights

RESUMABLE = {
    "algorithm": {"kl_penalty_coef": 0.3},
    "optimizer": {"schedule": "cosine", "warmup_steps": 4, "decay_steps": 6, "weight_decay": 0.01},
    "rollout": {"dump": True},
    "checkpoint": {"every": 1, "keep": 2},
}


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != "lock"}


def tensorboard_steps(run):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    events = [event for file in (run / "tensorboard").iterdir() for event in EventFileLoader(str(file)).Load()]
    return [event.step for event in events for value in event.summary.value if value.tag == "train/loss"]


@pytest.mark.parametrize(
    ("dtype", "extra"),
    [
        ("float32", ["parallel.tensor=2"]),
        (
            "bfloat16",
            ["checkpoint.background=true", "parallel.overlap_grad_reduce=true", "parallel.overlap_param_gather=true"],
        ),
    ],
)
def test_six_steps_equal_three_and_three_bit_for_bit(dtype, extra, ranks, replay_config, tmp_path):
    config, run = replay_config(RESUMABLE | {"model": {"dtype": dtype}}, steps=6), tmp_path / "run"
    ranks(2).run(train_here, config, *extra, f"run.dir={tmp_path / 'whole'}", "checkpoint.every=null")
    ranks(2).run(train_here, config, *extra, "run.steps=4")
    # As after a kill in the fourth save: its step is logged, with a torn line behind it.
    (run / "checkpoints/step-000004").rename(run / "checkpoints/step-000004.partial")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "train/lo')
    ranks(2).run(train_here, config, *extra)
    assert_same_weights(run / "hf", tmp_path / "whole/hf")
    for name in ("train/loss", "train/lr", "train/kl"):
        assert metrics(run, name) == metrics(tmp_path / "whole", name)
    assert metrics(run, "step") == tensorboard_steps(run) == [1, 2, 3, 4, 5, 6]
    assert read_lines(run / "rollouts.jsonl") == read_lines(tmp_path / "whole/rollouts.jsonl")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000005", "step-000006"]


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [
        ("llama", (8, "tensor: 4, pipeline: 2, virtual_pipeline: 2"), (2, "")),
        ("qwen2", (1, ""), (8, "tensor: 2, context: 2, pipeline: 2")),
        ("qwen3-moe", (2, "expert: 2"), (1, "")),
        ("qwen3-moe-unnormalised", (2, "tensor: 2"), (8, "pipeline: 2, expert: 4")),
    ],
)
def test_resuming_in_another_layout_and_exporting(family, first, second, model, ranks, replay_config, tmp_path):
    config, run = replay_config(RESUMABLE | {"checkpoint": {"every": 3}}, family, steps=6), tmp_path / "run"
    ranks(1).run(train_here, config, f"run.dir={tmp_path / 'whole'}", "checkpoint.every=null")
    for (size, layout), steps in ((first, 3), (second, 6)):
        ranks(size).run(train_here, config, *[f"parallel={{{layout}}}"], f"run.steps={steps}")
        assert main(["export", str(run), str(tmp_path / f"export{steps}")]) == 0
        assert_same_weights(tmp_path / f"export{steps}", run / "hf")
    before, whole, resumed = (weights(folder) for folder in (model(family), tmp_path / "whole/hf", run / "hf"))
    for name in before:
        assert (resumed[name] - whole[name]).norm() <= 1e-4 * (whole[name] - before[name]).norm(), name
    assert (tmp_path / "export6/tokenizer.json").read_bytes() == (model(family) / "tokenizer.json").read_bytes()
    assert main(["export", str(run), str(tmp_path / "export6")]) == 2


def flip_a_byte(run):
    file = next((run / "checkpoints/step-000002").glob("*.distcp"))
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def from_the_future(run):
    file = run / "checkpoints/step-000002/checkpoint.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))


def test_a_folder_that_cannot_be_resumed_is_refused_and_left_as_it_is(model, ranks, replay_config, tmp_path):
    config, run = replay_config({"checkpoint": {"every": 1}}), tmp_path / "run"
    ranks(1).run(train_here, config, "run.steps=2")
    shutil.copytree(run, tmp_path / "intact")
    for spoil, overrides, message in [
        (flip_a_byte, [], "does not match its checksum"),
        (lambda run: (run / "checkpoints/step-000002/.metadata").unlink(), [], ".metadata is missing"),
        (from_the_future, [], "format version 99"),
        (lambda run: None, [f"model.path={model('llama', seed=1)}"], "another model"),
        (lambda run: None, ["run.steps=1"], "already past step 1"),
        (lambda run: shutil.rmtree(run / "checkpoints"), [], "finished run with no checkpoint"),
    ]:
        spoil(run)
        before = snapshot(run)
        assert message in ranks(1).run(train_here, config, *overrides)[0]
        assert snapshot(run) == before
        shutil.rmtree(run)
        shutil.copytree(tmp_path / "intact", run)
    with (run / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another job" in ranks(1).run(train_here, config)[0]


def test_the_stop_file_saves_and_a_new_launch_goes_on(ranks, replay_config, tmp_path):
    config, run = replay_config(), tmp_path / "run"
    run.mkdir()
    (run / "STOP").touch()
    ranks(2).run(train_here, config)
    assert metrics(run, "step") == [1] and (run / "checkpoints/step-000001").exists() and not (run / "hf").exists()
    ranks(2).run(train_here, config)
    assert metrics(run, "step") == [1, 2, 3]


def test_format_version_1_still_opens(ranks, tmp_path):
    """The stored run was written by the first release. Never write it anew: add one for each new format."""
    shutil.copytree("tests/stored/format-1", tmp_path / "run")
    ranks(1).run(train_here, "configs/regression/ppo.yaml", f"run.dir={tmp_path / 'run'}", "run.device=cpu")
    assert metrics(tmp_path / "run", "step") == [1, 2, 3, 4]
    assert main(["compare", str(tmp_path / "run"), "configs/regression/curves/ppo.jsonl"]) == 0
