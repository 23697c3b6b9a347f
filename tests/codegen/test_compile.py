from dataclasses import replace

import pytest

from strata_compile.codegen.build import build_target
from strata_compile.codegen.cache import compile_cached
from strata_compile.codegen.render import render_module
from strata_compile.codegen.spec import choose_spec
from strata_compile.formats.codings import CODINGS
from strata_compile.formats.errors import InputError
from strata_compile.formats.models.synthetic import geometry

SMALL_BLOCKS = ["Q2_0", "Q4_0", "Q8_0", "F16", "BF16"]


def spills(model, arch):
    spec = choose_spec(model, arch)
    usage = compile_cached(build_target(spec).source, arch).usage
    assert usage.keys() == {kernel.name for kernel in spec.launch_table((0, 0)).kernels}
    return {name: used.local_bytes for name, used in usage.items() if used.local_bytes}


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    ("hidden", "ffn", "top_k", "types"), [(2880, 2880, 4, SMALL_BLOCKS), (7168, 2048, 8, CODINGS)]
)
def test_large_shapes_compile_without_spills(arch, hidden, ffn, top_k, types):
    assert spills(geometry(hidden, ffn, top_k, [(name,) * 3 for name in types]), arch) == {}


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_89", "sm_100", "sm_120"])
def test_other_architectures_compile_without_spills(arch):
    assert spills(geometry(2048, 768, 8, [("Q4_K", "Q4_K", "Q6_K"), ("Q2_0", "BF16", "Q8_0")]), arch) == {}


def test_a_kernel_that_spills_is_given_more_registers():
    spec = choose_spec(geometry(512, 256, 2, [("Q4_K",) * 3]), "sm_90")
    name = spec.layer_kernels(spec.kinds[0]).gate_up.name
    starved = replace(spec, registers={name: 32})
    assert compile_cached(render_module(starved), "sm_90").usage[name].local_bytes > 0
    assert compile_cached(build_target(starved).source, "sm_90").usage[name].local_bytes == 0


def test_layers_of_the_same_types_share_kernels():
    spec = choose_spec(geometry(512, 256, 2, [("Q4_0",) * 3, ("Q8_0",) * 3, ("Q4_0",) * 3]), "sm_90")
    assert [kind.layers for kind in spec.kinds] == [(0, 2), (1,)]


def test_a_models_name_never_reaches_the_source():
    model = geometry(512, 256, 2, [("Q4_0",) * 3])
    renamed = replace(model, name="\n#error", source="elsewhere")
    assert render_module(choose_spec(renamed, "sm_90")) == render_module(choose_spec(model, "sm_90"))


def test_an_architecture_that_the_compiler_lacks_is_named():
    with pytest.raises(InputError, match=r"cannot compile these kernels for sm_52.*\n.*cu12"):
        spills(geometry(512, 256, 2, [("Q4_0",) * 3]), "sm_52")


@pytest.mark.parametrize(
    ("hidden", "top_k", "message"), [(512, 65, "at most 64"), (16384, 2, "KiB of shared memory")]
)
def test_a_shape_beyond_the_kernels_is_refused(hidden, top_k, message):
    with pytest.raises(InputError, match=message):
        choose_spec(geometry(hidden, 256, top_k, [("F16",) * 3], experts=128), "sm_90")
