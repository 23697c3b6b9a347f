import hashlib
import json
import shutil

import pytest

from strata_compile.formats import artifact as artifact_file
from strata_compile.formats.artifact import read_artifact, write_artifact
from strata_compile.formats.errors import InputError
from strata_compile.runtime import load
from support.json_mutants import json_mutants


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
        load(folder, backend="cpu")
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name}: cannot read"):
        read_artifact(folder)


def test_a_newer_version_asks_for_an_upgrade(folder):
    (folder / "artifact.json").write_text(json.dumps({"format": "strata-compile artifact", "version": 3}))
    with pytest.raises(InputError, match=r"version 3.*\nUpgrade"):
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


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("artifact.json", '{"format": "other", "version": 1}', "not an artifact's index"),
        ("manifest.json", "{}", r"holds manifest\.json"),
        ("artifact.json/notes.txt", "mine", "not an ordinary file"),
    ],
)
def test_another_programs_folder_is_left_alone(small, tmp_path, name, text, message):
    (path := tmp_path / "theirs" / name).parent.mkdir(parents=True)
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        write_artifact(tmp_path / "theirs", read_artifact(small.artifact()))
    assert path.read_text() == text


def rewrite(folder, name, data):
    """With a checksum to match."""
    (folder / name).write_bytes(data)
    index = json.loads((folder / "artifact.json").read_bytes())
    index["sha256"][name] = hashlib.sha256(data).hexdigest()
    (folder / "artifact.json").write_text(json.dumps(index))


@pytest.mark.parametrize("checksum", ["stale", "mended"])
@pytest.mark.parametrize(
    ("offset", "message"), [(0, "overlaps the layer before"), (2**40, "beyond the arena")]
)
def test_a_manifest_edited_to_overlap_or_overflow_is_refused(folder, checksum, offset, message):
    manifest, index = (
        json.loads((folder / "manifest.json").read_bytes()),
        (folder / "artifact.json").read_bytes(),
    )
    manifest["cards"][0]["layers"][1]["offset"] = offset
    rewrite(folder, "manifest.json", json.dumps(manifest).encode())
    if checksum == "stale":
        (folder / "artifact.json").write_bytes(index)
    with pytest.raises(InputError, match=message):
        load(folder, backend="cpu")


@pytest.mark.parametrize("name", ["../outside.cubin", "sub/../../outside.cubin"])
def test_a_listed_path_that_leaves_the_artifact_is_refused(folder, name):
    (folder / "sub").mkdir()
    rewrite(folder, name, b"code")
    with pytest.raises(InputError, match="not one of the artifact's own"):
        load(folder, backend="cpu")


def test_a_link_that_leaves_the_artifact_is_refused_and_one_to_it_is_not(folder, tmp_path):
    (tmp_path / "link").symlink_to(folder)
    assert read_artifact(tmp_path / "link") == read_artifact(folder)
    (cubin,) = folder.glob("*.cubin")
    cubin.symlink_to(cubin.rename(tmp_path / "outside.cubin"))
    with pytest.raises(InputError, match="link that leaves the artifact"):
        load(folder, backend="cpu")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda table: table.update(arch="sm_61"), "it is for 'sm_61'"),
        (lambda table: table["kinds"].pop(), "its layers are not the model's"),
        (lambda table: table["kinds"][0].update(prompts=[]), "lacks some of its kernels"),
        (lambda table: table["route"].update(threads=0), "cannot be launched"),
        (lambda table: table.update(kinds=[{}] * 9000), "more than 8,192 records"),
        (lambda table: table.update(arch=" " * 2**20), "larger than 1 MiB"),
    ],
)
def test_a_launch_table_must_fit_the_manifest(folder, edit, message):
    (path,) = folder.glob("*.launch.json")
    edit(table := json.loads(path.read_bytes()))
    rewrite(folder, path.name, json.dumps(table).encode())
    with pytest.raises(InputError, match=message):
        read_artifact(folder)


@pytest.mark.parametrize("pattern", ["artifact.json", "*.launch.json"])
def test_any_edit_gives_an_artifact_or_a_clear_error(folder, pattern):
    (path,), refused = folder.glob(pattern), 0
    for mutant in json_mutants(path.read_bytes(), 120):
        path.write_bytes(mutant) if pattern == path.name else rewrite(folder, path.name, mutant)
        try:
            artifact = read_artifact(folder)
        except InputError as error:
            assert str(folder) in str(error) and len(str(error)) < 800
            refused += 1
            continue
        for target in artifact.targets:  # there is none if the stamp was edited
            assert all(target.launches.of_layer(layer.index) for layer in artifact.manifest.model.layers)
    assert refused > 60


def test_a_reader_that_a_build_overtakes_gets_the_new_artifact(small, folder, monkeypatch):
    new, parse = read_artifact(small.artifact(12)), artifact_file._read_listed

    def overtaken(*arguments):
        monkeypatch.undo()
        write_artifact(folder, new)
        return parse(*arguments)

    monkeypatch.setattr(artifact_file, "_read_listed", overtaken)
    assert read_artifact(folder) == new
