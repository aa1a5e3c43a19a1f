"""An entry whose row is absent from the source is not matched to another row's similar name."""

import pytest

from unlearn_core.data.ids.near_misses import NearMissIndex


@pytest.mark.parametrize(
    ("known", "entry"),
    [
        ("test/cat/1.jpg", "cat/1.jpg"),
        ("cat/1.jpg", "test/cat/1.jpg"),
        ("dog/1.jpg", "cat/1.jpg"),
        ("john.lee", "john.doe"),
        ("ann@mail.com", "ann@mail.org"),
        ("900000000000000124", "900000000000000123"),
        ("12345678", "1234e567"),
    ],
)
def test_different_name_is_not_near_miss(known, entry):
    assert NearMissIndex([known], "test/").find_original(entry) is None


@pytest.mark.parametrize(
    ("known", "entry"),
    [
        ("test/cat/1.jpg", "/pets/test/cat/1.jpg"),
        ("cat/1.jpg", "/home/test/pets/train/cat/1.png"),
        ("123456789012345678", "123456789012345680"),
        ("123456789012345678", "1.2345678901234568e+17"),
        ("123456789012345678", "1,23E+17"),
    ],
)
def test_reformatted_name_is_near_miss(known, entry):
    assert NearMissIndex(["5", known], "test/").find_original(entry) == known
