from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpudeck.model import quantities
from gpudeck.model.errors import InputError


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("6Gi", 6 << 30),
        ("1.5Gi", 3 << 29),
        (".5Mi", 1 << 19),
        ("5.", 5),
        ("+2Ki", 2048),
        ("4G", 4 * 10**9),
        ("8k", 8000),
        ("1E", 10**18),
        ("1E3", 1000),
        ("12e-1", Fraction(6, 5)),
        ("100m", Fraction(1, 10)),
        ("7n", Fraction(7, 10**9)),
        ("9007199254740993", 2**53 + 1),
        (16384, 16384),
        (0.1, Fraction(1, 10)),
        ("1e102", 10**60),
        ("1e999999999", 10**60),
    ],
)
def test_every_spelling_is_read_exactly(written, value):
    assert quantities.parse(written) == value


@pytest.mark.parametrize(
    ("written", "advice"),
    [
        ("4GB", "4Gi"),
        ("4 Gi", "4Gi"),
        ("512mib", "512Mi"),
        ("4g", "4Gi"),
        ("lots", "512Mi or 6Gi"),
        ("1e", "512Mi or 6Gi"),
    ],
)
def test_a_near_miss_is_given_the_right_form(written, advice):
    with pytest.raises(InputError, match=f"{advice}$"):
        quantities.parse(written)


def test_bytes_round_up_to_mib():
    assert [quantities.to_mib(each) for each in ("1Mi", 1048577, "4G")] == [1, 2, 3815]


@given(st.text("0123456789.+-eEiKkMmGB \n٣", max_size=12))
def test_any_text_is_a_number_or_a_one_line_refusal(text):
    try:
        outcome = quantities.parse(text)
    except InputError as error:
        outcome = str(error)
    assert isinstance(outcome, Fraction) or "\n" not in outcome
