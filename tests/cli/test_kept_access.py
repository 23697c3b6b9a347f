"""What replaces a file or a folder is open to the same people."""

import os
import shutil
import stat
import struct
import sys

import pytest

from strata_compile.formats.artifact import read_artifact, write_artifact
from support.clusters import write_cluster
from support.command import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's modes and ACLs")
as_root = pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="it gives files away")


@pytest.fixture(autouse=True)
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


@pytest.fixture
def replan(small, tmp_path):
    def write():
        assert run("plan", small.path, "--gpu", "T4", "-o", tmp_path / "plan.json").status == 0
        return tmp_path / "plan.json"

    return write


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes(folder):
    return {path.relative_to(folder): mode(path) for path in (folder, *folder.rglob("*"))}


def acl_for_one_reader():
    """user::rw- user:1234:r-- group::--- mask::r-- other::---, which shows as mode 640."""
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def set_acl(path, which):
    try:
        os.setxattr(path, f"system.posix_acl_{which}", acl_for_one_reader())
    except OSError:
        pytest.skip("this file system has no ACLs")


@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o400], ids=oct)
def test_a_file_keeps_its_mode_and_so_does_its_draft(replan, monkeypatch, wanted):
    path = replan()
    assert mode(path) == 0o644
    path.chmod(wanted)
    drafts = []
    monkeypatch.setattr(os, "fsync", lambda file: drafts.append(stat.S_IMODE(os.fstat(file).st_mode)))
    assert (mode(replan()), drafts) == (wanted, [wanted])


@pytest.mark.parametrize("wanted", [0o700, 0o2770, 0o500], ids=oct)
def test_an_artifact_keeps_its_modes(small, tmp_path, monkeypatch, wanted):
    artifact = read_artifact(shutil.copytree(small.artifact(), out := tmp_path / "out"))
    (out / "manifest.json").chmod(0o600)
    out.chmod(wanted)
    before, drafts = modes(out), set()
    monkeypatch.setattr(os, "fsync", lambda _: drafts.update(map(mode, tmp_path.glob(".out.*"))))
    write_artifact(out, artifact)
    assert (modes(out), drafts, list(tmp_path.iterdir())) == (before, {wanted | 0o700}, [out])


def test_a_new_host_is_as_private_as_the_earlier_ones(small, tmp_path):
    def build(**hosts):
        cluster = write_cluster(tmp_path / "cluster.toml", **hosts)
        assert run("build", small.path, "--cluster", cluster, "-o", out).status == 0

    (out := tmp_path / "out").mkdir(0o750)
    build(a=12, b=12)
    for path in out.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    build(a=12, c=12)
    assert (out / "c").is_dir()
    assert {(len(name.parts), each) for name, each in modes(out).items()} == {
        (0, 0o750),
        (1, 0o700),
        (2, 0o600),
    }


@as_root
def test_the_owner_and_the_group_stay(small, replan, tmp_path):
    out = shutil.copytree(small.artifact(), tmp_path / "out")
    paths = replan(), out, *out.iterdir()
    for path in paths:
        os.chown(path, 1234, 5678)
    replan()
    write_artifact(out, read_artifact(out))
    assert {(path.stat().st_uid, path.stat().st_gid) for path in paths} == {(1234, 5678)}


@as_root
@pytest.mark.parametrize(("before", "after"), [(0o640, 0o600), (0o604, 0o600), (0o664, 0o644)])
def test_a_group_that_cannot_stay_leaves_its_rights_to_no_other(replan, monkeypatch, before, after):
    def refuse(*_):
        raise PermissionError

    os.chown(path := replan(), -1, 5678)
    path.chmod(before)
    monkeypatch.setattr(os, "chown", refuse)
    assert mode(replan()) == after


def test_an_acl_stays(replan):
    set_acl(replan(), "access")
    assert os.getxattr(replan(), "system.posix_acl_access") == acl_for_one_reader()


def test_the_folders_acl_adds_no_reader(replan, tmp_path):
    replan().chmod(0o640)
    set_acl(tmp_path, "default")
    assert "system.posix_acl_access" not in os.listxattr(replan())
