import fcntl
import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from megatron_rl.cli import main
from tests.helpers.ranks import train_and_listen, train_here
from tests.helpers.support import assert_same_weights, extended, metrics, read_lines, weights, write_lines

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
        pytest.param("llama", (8, "tensor: 4, pipeline: 2, virtual_pipeline: 2"), (2, ""), marks=pytest.mark.slow),
        extended("qwen2", (1, ""), (8, "tensor: 2, context: 2, pipeline: 2")),
        ("qwen3-moe", (2, "expert: 2"), (1, "")),
        extended("qwen3-moe-unnormalised", (2, "tensor: 2"), (8, "pipeline: 2, expert: 4")),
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


def edited(**changes):
    def edit(run):
        file = run / "checkpoints/step-000002/checkpoint.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


def one_weight_changed(folder, target):
    """Far from the few rows that the fingerprint reads."""
    shutil.copytree(folder, target)
    tensors = weights(target)
    tensors["model.layers.2.mlp.up_proj.weight"][-1, -1] += 1
    save_file(tensors, target / "model.safetensors")
    return target


def test_a_folder_that_cannot_be_resumed_is_refused_and_left_as_it_is(model, ranks, replay_config, tmp_path):
    config, run = replay_config({"checkpoint": {"every": 1}}), tmp_path / "run"
    ranks(1).run(train_here, config, "run.steps=2")
    shutil.copytree(run, tmp_path / "intact")
    lines = read_lines(tmp_path / "replay.jsonl")
    lines[0]["turns"][0]["reward"] += 1
    other_rewards = write_lines(tmp_path / "other.jsonl", lines)
    for spoil, overrides, message in [
        (flip_a_byte, [], "does not match its checksum"),
        (lambda run: (run / "checkpoints/step-000002/.metadata").unlink(), [], ".metadata is missing"),
        (edited(files=None), [], "files: input should be an object"),
        (edited(files={}), [], "lacks its list of files"),
        (edited(step=1), [], "says step 1, unlike the folder's name"),
        (edited(optimizer_updates=9), [], "it was saved as 4"),
        (lambda run: None, [f"model.path={one_weight_changed(model(), tmp_path / 'other')}"], "another model"),
        (lambda run: None, [f"rollout.replay={other_rewards}"], "run.accept_changes=[data]"),
        (edited(format_version=99), [], "format version 99"),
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


def test_what_a_resume_sets_aside_is_announced_and_no_old_export_looks_new(ranks, replay_config, tmp_path):
    config, run = replay_config({"checkpoint": {"every": 1}}), tmp_path / "run"
    ranks(1).run(train_here, config, "run.steps=2")
    exported = snapshot(run / "hf").values()
    shutil.rmtree(run / "checkpoints/step-000002")
    (run / "STOP").touch()
    ((_, output),) = ranks(1).run(train_and_listen, config)
    assert "metrics.jsonl after step 1" in output and "superseded-metrics.jsonl" in output
    assert not (run / "hf").exists() and "hf-step-000002" in output
    assert sorted(snapshot(run / "hf-step-000002").values()) == sorted(exported)


def test_a_run_whose_updates_are_all_skipped_fails(ranks, replay_config, tmp_path):
    (tmp_path / "loss.py").write_text("def loss(logprobs):\n    return logprobs.sqrt()\n")
    config = replay_config({"algorithm": {"loss_fn": f"{tmp_path}/loss.py:loss"}, "checkpoint": {"every": 1}}, steps=12)
    for steps, idle in ((2, "2 steps"), (12, "10 steps")):
        assert (
            f"every update of the last {idle} was skipped" in ranks(1).run(train_here, config, f"run.steps={steps}")[0]
        )
        assert not (tmp_path / "run/hf").exists() and "finished" not in (tmp_path / "run/run.json").read_text()
