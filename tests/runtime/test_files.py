"""Writing by rename, and what a crash leaves."""

from pathlib import Path
from unittest import mock

import pytest

from megatron_rl.runtime.files import begin_folder, replace_folder


def test_a_crash_between_the_two_renames_keeps_the_old_folder_until_a_write_succeeds(tmp_path):
    folder = tmp_path / "model"
    (begin_folder(folder) / "old").touch()
    replace_folder(folder)

    def crashing(path, target, rename=Path.rename):
        if target == folder:
            raise KeyboardInterrupt
        return rename(path, target)

    (begin_folder(folder) / "lost").touch()
    with mock.patch.object(Path, "rename", crashing), pytest.raises(KeyboardInterrupt):
        replace_folder(folder)
    (begin_folder(folder) / "new").touch()
    assert (tmp_path / ".model.previous/old").exists()

    replace_folder(folder)
    assert sorted(tmp_path.rglob("*")) == [folder, folder / "new"]
