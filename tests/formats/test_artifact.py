import json
import shutil
from pathlib import Path

import pytest

from strata_compile.formats.artifact import read_artifact, write_artifact
from strata_compile.formats.errors import InputError, StrataError


@pytest.fixture
def folder(small, tmp_path):
    return shutil.copytree(small.artifact(), tmp_path / "artifact")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_what_is_read_writes_the_same_bytes(folder, tmp_path):
    write_artifact(tmp_path / "a" / "copy", read_artifact(folder))
    assert contents(tmp_path / "a" / "copy") == contents(folder)


@pytest.mark.parametrize("pattern", ["*.cubin", "*.cu", "*.launch.json", "manifest.json"])
def test_a_changed_or_missing_file_is_named(folder, pattern):
    (path,) = folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{path.name} has changed"):
        read_artifact(folder)
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name}: cannot read"):
        read_artifact(folder)


def test_a_newer_version_asks_for_an_upgrade(folder):
    (folder / "artifact.json").write_text(json.dumps({"format": "strata-artifact", "version": 2}))
    with pytest.raises(InputError, match=r"version 2.*\nUpgrade"):
        read_artifact(folder)


def test_a_damaged_index_is_named(folder):
    (folder / "artifact.json").write_text("{")
    with pytest.raises(InputError, match=r"artifact\.json is damaged"):
        read_artifact(folder)


def test_an_artifact_replaces_an_earlier_one(small, folder):
    write_artifact(folder, read_artifact(small.artifact(12)))
    assert contents(folder) == contents(small.artifact(12))
    assert [path.name for path in folder.parent.iterdir()] == ["artifact"]


def test_a_folder_with_other_files_is_left_alone(small, folder):
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        write_artifact(folder, read_artifact(small.artifact(12)))
    assert contents(folder) == before


def test_a_failed_rename_leaves_the_earlier_artifact(small, folder, monkeypatch):
    before, artifact, rename, renames = contents(folder), read_artifact(small.artifact(12)), Path.rename, []

    def fail_the_second(path, target):
        renames.append(path)
        if len(renames) == 2:
            raise OSError(28, "No space left on device")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", fail_the_second)
    with pytest.raises(StrataError, match="No space left"):
        write_artifact(folder, artifact)
    assert contents(folder) == before
    assert [path.name for path in folder.parent.iterdir()] == ["artifact"]
