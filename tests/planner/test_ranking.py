import numpy as np
import pytest

from strata_compile.formats.errors import InputError
from strata_compile.planner.ranking import line_up, rank
from support.plans import profile_of, toy_model


def test_repeats_go_and_unnamed_pairs_follow_without_heat():
    ranking = rank(np.array([(1, 2), (1, 2), (0, 0)]), 2, 3)
    assert ranking.pairs.tolist() == [[1, 2], [0, 0], [1, 0], [0, 1], [1, 1], [0, 2]]
    assert ranking.heat.tolist() == pytest.approx([1, 2**-0.5, 0, 0, 0, 0])


@pytest.mark.parametrize("pair", [(2, 0), (0, 3), (-1, 0)])
def test_a_pair_out_of_range_is_refused(pair):
    with pytest.raises(InputError, match="outside 2 layers × 3 experts"):
        rank(np.array([pair]), 2, 3)


def test_a_profile_may_count_moe_layers_or_all_layers():
    model = toy_model(first_layer=2)
    moe_only = profile_of(3, 8, [(2, 7), (0, 1)])
    all_layers = profile_of(5, 8, [(4, 7), (1, 3), (2, 1)])
    assert line_up(moe_only, model).tolist() == line_up(all_layers, model).tolist() == [[2, 7], [0, 1]]


@pytest.mark.parametrize(("layers", "experts"), [(4, 8), (3, 16)])
def test_another_models_profile_is_refused_with_both_shapes(layers, experts):
    shapes = rf"toy.strp.*{layers} layers × {experts} experts.*3 MoE layers × 8 experts \(5 layers in all\)"
    with pytest.raises(InputError, match=shapes):
        line_up(profile_of(layers, experts, []), toy_model(first_layer=2))
