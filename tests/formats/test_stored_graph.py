"""A graph in a manifest, and its programs in an artifact."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from strata_compile.codegen.build import build_artifact
from strata_compile.formats.artifact import read_artifact, write_artifact
from strata_compile.formats.errors import InputError
from strata_compile.formats.graph import memory
from strata_compile.formats.kernels.program import Launch
from strata_compile.formats.kernels.scratch import workspace_row_bytes
from strata_compile.formats.manifest_file import dump_manifest, parse_manifest
from strata_compile.planner.plan import plan
from support.artifacts import machine_for
from support.graphs import DELTA, RandomModel
from support.json_mutants import json_mutants

SHAPE = RandomModel(windows=(21, None), biases=True, scaled=True)
MANIFEST = plan(replace(SHAPE.model, graph=SHAPE.graph), machine_for())
DATA = dump_manifest(MANIFEST)


def parsed(data):
    return parse_manifest(data, Path("m.json"))


def first(document, kind):
    return next(each for each in document["graph"]["operators"] if each["kind"] == kind)


def test_a_graph_comes_back_and_an_operator_takes_one_line():
    assert parsed(DATA) == MANIFEST
    lines = [line for line in DATA.splitlines() if b'"kind"' in line]
    assert [json.loads(line.rstrip(b","))["out"] for line in lines] == [o.out for o in SHAPE.graph.operators]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda d: first(d, "norm").update(kind="mamba"), "graph.operators.*'mamba'"),
        (lambda d: first(d, "norm").update(gain=2), "norm.gain: unknown key"),
        (lambda d: first(d, "norm").pop("epsilon"), "norm.epsilon: field required"),
        (lambda d: first(d, "norm").update(epsilon=float("nan")), "epsilon is nan"),
        (lambda d: first(d, "linear").update(x=10**6), "reads value 1000000"),
        (lambda d: first(d, "linear")["weight"].update(shape=[256, 32]), r"of shape \[256, 32\]"),
        (lambda d: d["model"].update(top_k=1), "takes 2 of 6 experts.*the model 1 of 6"),
        (lambda d: d["model"].update(graph=d.pop("graph")), "model.graph: unknown key"),
        (lambda d: d["settings"].update(chunk_tokens=8193), "cannot run chunks of 8193 tokens"),
        (lambda d: d["graph"].update(widths=[1] * 2**19), "its graph has more than 524,288 values"),
    ],
)
def test_a_fault_in_the_graph_is_named(edit, message):
    edit(document := json.loads(DATA))
    with pytest.raises(InputError, match=f"m.json.*{message}"):
        parsed(json.dumps(document).encode())


def test_any_edit_of_the_graph_gives_one_that_has_a_memory_plan_or_a_clear_error():
    start, accepted = DATA[: DATA.index(b'"graph": ')], 0
    for mutant in json_mutants(json.dumps(json.loads(DATA)["graph"]).encode(), 400):
        try:
            manifest = parsed(start + b'"graph": ' + mutant + b"}")
        except InputError as error:
            assert str(error).startswith("m.json") and len(str(error)) < 1000
            continue
        accepted += 1
        assert parsed(dump_manifest(manifest)) == manifest
        assert all(memory.stage_reserves(manifest.model, manifest.model.graph, range(2), 64, 64).values())
    assert 3 < accepted < 100


@pytest.mark.exhaustive
def test_a_model_of_the_most_layers_is_within_the_limits():
    shape = replace(SHAPE, windows=(21, None) * 512)
    manifest = plan(shape.model, machine_for())
    manifest = replace(manifest, model=replace(shape.model, graph=shape.graph))
    assert parsed(dump_manifest(manifest)) == manifest


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "artifact"
    return build_artifact(MANIFEST, folder), folder


@pytest.fixture
def folder(built, tmp_path):
    return shutil.copytree(built[1], tmp_path / "artifact")


def rewrite_program(folder, data):
    """With a checksum to match."""
    (path,), index = folder.glob("*.program.json"), json.loads((folder / "artifact.json").read_bytes())
    path.write_bytes(data)
    index["sha256"][path.name] = hashlib.sha256(data).hexdigest()
    (folder / "artifact.json").write_text(json.dumps(index))


def test_a_program_comes_back_with_its_code(built):
    artifact, folder = built
    assert read_artifact(folder) == artifact
    ((arch, program),) = ((target.launches.arch, target.program) for target in artifact.targets)
    for kernel in program.kernels:
        assert (folder / f"{arch}.{kernel.name}.cu").read_bytes().decode() == kernel.source


def test_a_hybrids_graph_and_program_come_back(tmp_path):
    shape = RandomModel(windows=(DELTA, None), gated=True, shared_expert=True, turning=0.25)
    manifest = plan(replace(shape.model, graph=shape.graph), machine_for())
    assert build_artifact(manifest, tmp_path / "artifact") == (
        artifact := read_artifact(tmp_path / "artifact")
    )
    assert artifact.manifest.model.graph == shape.graph


def test_a_rebuild_leaves_no_kernel_of_the_earlier_program(built, folder):
    targets = tuple(replace(target, program=None) for target in built[0].targets)
    write_artifact(folder, replace(built[0], manifest=replace(MANIFEST, model=SHAPE.model), targets=targets))
    assert len(list(folder.iterdir())) == 5


@pytest.mark.parametrize("pattern", ["*.*.cubin", "*.*.cu", "*.program.json"])
def test_a_changed_or_missing_file_is_named(folder, pattern):
    path = max(folder.glob(pattern))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{path.name} has changed"):
        read_artifact(folder)
    path.unlink()
    with pytest.raises(InputError, match=f"{path.name}: cannot read"):
        read_artifact(folder)


def given(program, space, number, regime="window"):
    """Changes the first argument in that space."""
    arguments = (each for step in program["bodies"][regime] for each in step.get("arguments", ()))
    next(each for each in arguments if each[0] == space)[1] = number


def experts_call(program):
    return next(step for step in program["bodies"]["one"] if "workspace" in step)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda p: given(p, "values", 2**30), "out of bounds"),
        (lambda p: given(p, "values", -32), "out of bounds"),
        (lambda p: given(p, "weight", 20), "layer 0 is given .'weight', 20."),  # another card may have it
        (lambda p: given(p, "cache", 0), "out of bounds"),
        (lambda p: given(p, "pages", 0), "out of bounds"),
        (lambda p: given(p, "batch", 2**20), "out of bounds"),
        (lambda p: p["bodies"]["one"][0]["arguments"].append(["chosen", 0]), "out of bounds|count of arg"),
        (lambda p: p["bodies"]["window"][0]["arguments"].pop(), "differ in their count of arguments"),
        (lambda p: experts_call(p).update(workspace=2**30), "experts of layer 0 .* out of bounds"),
        (lambda p: p["bodies"]["one"].remove(experts_call(p)), "calls of the experts"),
        (lambda p: p["bodies"]["one"].reverse(), "its layers are not the model's"),
        (lambda p: p["bodies"].pop("prompt"), "lacks some of its launches"),
        (lambda p: p["greedy"][0].update(layer=0), "in another layer"),
        (lambda p: p["kernels"].pop(0), "lacks the kernel"),
        (lambda p: p["kernels"].append(p["kernels"][0]), "a kernel twice"),
        (lambda p: p["kernels"][0].update(name="../x"), "cannot be launched"),
        (lambda p: p["kernels"][0].update(threads=2048), "cannot be launched"),
        (lambda p: p["kernels"][0]["grid"][0].update(per=0), "cannot be launched"),
        (lambda p: p.update(greedy=[0] * 5000), "it has 5,000 faults"),
        (lambda p: p.update(greedy=[0] * 2**20), "more than 1,048,576 values"),
        (lambda p: p.update(lay_out=" " * 2**24), "larger than 16 MiB"),
    ],
)
def test_a_program_must_fit_the_graph(folder, edit, message):
    (path,) = folder.glob("*.program.json")
    edit(program := json.loads(path.read_bytes()))
    rewrite_program(folder, json.dumps(program).encode())
    with pytest.raises(InputError, match=f"{path.name}.*({message})"):
        read_artifact(folder)


def test_any_edit_of_a_program_stays_in_its_pool_or_gives_a_clear_error(folder):
    (path,), refused = folder.glob("*.program.json"), 0
    row_bytes = memory.pools(SHAPE.graph, workspace_row_bytes(SHAPE.model)).body.row_bytes
    for mutant in json_mutants(path.read_bytes(), 60):
        rewrite_program(folder, mutant)
        try:
            program = read_artifact(folder).targets[0].program
        except InputError as error:
            assert str(folder) in str(error) and len(str(error)) < 800
            refused += 1
            continue
        launches = (step for body in program.bodies.values() for step in body if isinstance(step, Launch))
        assert all(
            0 <= n <= row_bytes for each in launches for space, n in each.arguments if space == "values"
        )
    assert refused > 45
