import numpy as np
import pytest

from dpadv.audit.cache import Cache


def test_a_result_is_reused_only_for_the_same_question(tmp_path):
    cache = Cache(tmp_path, "model")
    assert cache.within(b"rows").array("name", lambda: np.array([1])) == 1
    assert cache.within(b"rows").array("name", lambda: np.array([2])) == 1
    others = [
        (cache.within(b"other"), "name"),
        (cache.within(b"rows"), "other"),
        (Cache(tmp_path).within(b"rows"), "name"),
    ]
    assert [other.array(name, lambda: np.array([3])) for other, name in others] == [3, 3, 3]


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda kept: kept[:100], lambda kept: kept.replace(b"\7", b"\6", 50)]
)
def test_a_damaged_result_is_computed_again(tmp_path, damage):
    values = np.full(100, 7, dtype=np.uint8)
    Cache(tmp_path).array("name", lambda: values)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    np.testing.assert_array_equal(Cache(tmp_path).array("name", lambda: values), values)
