"""Which files of a model on the hub are fetched."""

import huggingface_hub
from huggingface_hub.utils import filter_repo_objects

from megatron_rl.models.hf.hub import download_model
from megatron_rl.models.hf.writer import copy_companions


def test_mistrals_tokenizer_is_fetched_and_exported_and_its_second_copy_of_the_weights_is_not(monkeypatch, tmp_path):
    needed = {"config.json", "tekken.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"}
    others = {"consolidated.safetensors", "consolidated-00001-of-00002.safetensors", "original/model.safetensors"}

    def snapshot_download(name, **patterns):
        for file in filter_repo_objects([*needed, *others, "consolidated.safetensors.index.json"], **patterns):
            (tmp_path / file).write_text("{}")
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert {file.name for file in download_model("some/model").iterdir()} == needed
    (export := tmp_path / "export").mkdir()
    copy_companions(tmp_path, export, "bfloat16")
    assert (export / "tekken.json").exists()
