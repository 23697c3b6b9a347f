"""A card that the plan leaves out is neither compiled for nor needed."""

import pytest

from strata_compile.codegen.build import build_target
from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.artifact import Artifact, read_artifact, write_artifact
from strata_compile.formats.units import GIB
from strata_compile.runtime import load
from support.stand_in.machines import devices_for, gpu

FAST, DISPLAY = gpu("RTX 5090"), gpu("GTX 1070", memory_bytes=2 * GIB)


@pytest.mark.parametrize("present", [(FAST,), (DISPLAY, FAST)], ids=["taken out", "still there"])
def test_a_display_card_gets_no_code_and_no_context(tiny, stand_in, present):
    artifact = tiny.artifact_for(DISPLAY, FAST)
    assert [path.name for path in artifact.glob("*.cubin")] == ["sm_120.cubin"]
    assert read_artifact(artifact).targets == read_artifact(tiny.artifact_for(FAST)).targets
    driver = stand_in(devices_for(*present))
    with load(artifact, strict=True) as experts:
        tiny.answers(experts, 1)
        assert [bool(device.retained) for device in driver.devices] == [each is FAST for each in present]


def test_an_artifact_with_code_for_such_a_card_still_opens(tiny, tmp_path):
    built = read_artifact(tiny.artifact_for(FAST, gpu("RTX 3060")))
    spare = build_target(choose_spec(tiny.model, "sm_86"))
    write_artifact(tmp_path / "both", Artifact(built.manifest, (spare, *built.targets)))
    assert read_artifact(tmp_path / "both") == built
