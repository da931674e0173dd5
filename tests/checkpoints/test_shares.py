"""Each rank reads and writes only its share, and a save that is cut off anywhere loses nothing."""

import math
import shutil
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.checkpoints import checkpoint_folder
from megatron_rl.checkpoints.boxes import boxes
from megatron_rl.models.hf import writer
from megatron_rl.models.hf.stored_tensors import StoredTensor
from tests.helpers import published_forms
from tests.helpers.ranks import train_here, world
from tests.helpers.support import assert_same_weights, metrics, weights

pytestmark = pytest.mark.timeout(400)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(1, 30), st.data())
def test_boxes_cover_a_range_in_order(shape, largest, data):
    elements = np.arange(math.prod(shape)).reshape(shape)
    start = data.draw(st.integers(0, elements.size))
    stop, covered = data.draw(st.integers(start, elements.size)), []
    for box in boxes(tuple(shape), start, stop, largest):
        block = elements[tuple(slice(low, low + size) for low, size in zip(box.corner, box.shape))]
        assert block.shape == box.shape and block.size <= largest and block.flat[0] == box.first
        covered += block.flatten().tolist()
    assert covered == list(range(start, stop))


def values_read(config, *overrides):
    """How many of the Hugging Face weights this rank reads in a job."""
    counts, read = [], StoredTensor.read

    def counting(*arguments):
        counts.append((values := read(*arguments)).numel())
        return values

    with mock.patch.object(StoredTensor, "read", counting):
        assert train_here(config, *overrides) is None
    return sum(counts)


def test_replicas_share_the_reading_and_the_writing_and_a_resume_reads_no_weights(
    model, ranks, replay_config, tmp_path
):
    folder = shutil.copytree(model(), tmp_path / "model")
    config = replay_config({"model": {"path": folder}, "checkpoint": {"every": 1}}, steps=4)
    whole = sum(tensor.numel() for tensor in weights(folder).values())
    first, second = ranks(2).run(values_read, config, "run.steps=1")
    sizes = [file.stat().st_size for file in (tmp_path / "run/checkpoints/step-000001").glob("*.distcp")]
    assert len(sizes) == 2 and min(sizes) > 0.7 * max(sizes)

    fingerprint, nothing = ranks(2).run(values_read, config, "run.steps=2")  # which is a few rows, on rank 0
    assert nothing == 0 and fingerprint < whole / 5
    assert first + second == fingerprint + 2 * whole and second > 0.8 * whole  # once to check them, once to load
    assert sum(ranks(2).run(values_read, config, "run.steps=3", "algorithm.kl_penalty_coef=0.1")) == fingerprint + whole
    (folder / "model.safetensors").touch()
    assert sum(ranks(2).run(values_read, config)) == fingerprint + whole


def exported_tensors(config, hidden):
    """The names that this rank writes. With `hidden`, only rank 0 sees the folder."""
    names, write = [], writer.write_files

    def listening(*arguments):
        files = write(*arguments)
        names.extend(name for file in files for name in file.tensors)
        return files

    def exists(path, exists=Path.exists):
        return exists(path) and not (hidden and world().rank and path.name.startswith("seen-by-all"))

    with mock.patch.object(writer, "write_files", listening), mock.patch.object(Path, "exists", exists):
        assert train_here(config) is None
    return names


@pytest.mark.parametrize("hidden", [False, True])
def test_several_ranks_write_an_export_if_they_see_its_folder(hidden, model, ranks, replay_config, tmp_path):
    folder = published_forms.qwen3_5(tmp_path / "model", model("qwen3.5-moe"))
    changes = {"model": {"path": folder}, "parallel": {"expert": 2}, "sync": {"bucket_mib": 0.02}}
    config = replay_config(changes | {"optimizer": {"lr": 0.0}}, "qwen3.5-moe", steps=1)
    first, second = ranks(2).run(exported_tensors, config, hidden)
    assert sorted(first + second) == sorted(weights(folder)) and bool(second) != hidden
    assert_same_weights(tmp_path / "run/hf", folder)


def train_and_keep_every_state(config, run, states):
    """Copies the run folder before each change that rank 0 makes in a save, as a kill there would leave it."""
    seen, copying, listening = [], threading.Lock(), [world().is_leader]

    def hook(event, arguments):
        changes = event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir") or (
            event == "open" and "w" in str(arguments[1])
        )
        if changes and listening[0] and copying.acquire(blocking=False):
            listing = sorted(map(str, (run / "checkpoints").rglob("*")))
            if any(run.glob("checkpoints/*.partial")) and listing not in seen:
                seen.append(listing)
                shutil.copytree(run, states / str(len(seen)))
            copying.release()

    sys.addaudithook(hook)
    try:
        return train_here(config, "run.steps=2")
    finally:
        listening[0] = False  # a hook cannot be removed


@pytest.mark.extended
def test_a_save_that_is_cut_off_before_any_change_to_its_files_resumes(ranks, replay_config, tmp_path):
    config, run = replay_config({"checkpoint": {"every": 1, "keep": 1}}), tmp_path / "run"
    ranks(2).run(train_here, config, f"run.dir={tmp_path / 'whole'}")
    ranks(2).run(train_here, config, "run.steps=1")
    ranks(2).run(train_and_keep_every_state, config, run, tmp_path / "states")
    resumed_from = []
    for state in (tmp_path / "states").iterdir():
        resumed_from.append(checkpoint_folder.complete_checkpoints(state / "checkpoints")[-1].name)
        assert ranks(2).run(train_here, config, f"run.dir={state}") == [None] * 2
        assert_same_weights(state / "hf", tmp_path / "whole/hf")
        assert metrics(state, "step") == [1, 2, 3]
    assert resumed_from.count("step-000001") >= 6 and resumed_from.count("step-000002") >= 6
