"""The launch plans' table of thresholds, as a sweep sees it."""

import pytest

from moegraph import _native


@pytest.fixture(autouse=True)
def _defaults_afterwards():
    yield
    _native.set_thresholds({})


def changed():
    return {t.name: t.value for t in _native.thresholds() if t.value != t.default}


def test_every_default_is_a_candidate():
    for threshold in _native.thresholds():
        assert threshold.default in threshold.candidates
        assert threshold.candidates == sorted(set(threshold.candidates))


def test_a_threshold_moves_the_plan_until_the_next_setting():
    assert _native.describe_plan("route", 256, 256).startswith("1 launch ")
    _native.set_thresholds({"route_cluster_up_to_rows": 128})
    assert _native.describe_plan("route", 256, 256).startswith("2 launches ")
    _native.set_thresholds({"route_warps_per_block": 2})
    assert changed() == {"route_warps_per_block": 2}
    assert _native.describe_plan("route", 256, 256).startswith("1 launch ")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"route_warps_per_block": 3}, "route_warps_per_block is 3; expected one of 2, 4, 8, 16"),
        ({"x": 1}, "no threshold x"),
    ],
)
def test_a_refused_setting_changes_nothing(values, message):
    _native.set_thresholds({"route_warps_per_block": 2})
    with pytest.raises(ValueError, match=message):
        _native.set_thresholds({"align_pairs_per_block": 256, **values})
    assert changed() == {"route_warps_per_block": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sort", 1, 8), "operation is sort"),
        (("gate", 0, 8), "rows is 0"),
        (("route", 1, 5000), "columns is 5000"),
        (("sample", 1, 8, 8, 16, 1, 99), "device is 99"),
    ],
)
def test_a_plan_needs_sizes_that_the_operation_takes(arguments, message):
    with pytest.raises(ValueError, match=message):
        _native.describe_plan(*arguments)
