from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bench import UsageError
from bench.attacks.pgd import PGD
from bench.plugins import specs


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pgd", (None, "pgd", {})),
        ("pgd:steps=3, step-size = 2/255", (None, "pgd", {"steps": "3", "step_size": "2/255"})),
        ("my dir/a.py:Noise:scale=0.5", ("my dir/a.py", "Noise", {"scale": "0.5"})),
        (r"C:\work\a.py:Noise", (r"C:\work\a.py", "Noise", {})),
        ("wrap:inner=a.py:Noise", (None, "wrap", {"inner": "a.py:Noise"})),
    ],
)
def test_parse_spec_splits_file_name_and_settings(text, expected):
    assert specs.parse_spec(text) == expected


@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers(0, 255).map(lambda level: level / 255))
@example(1e308)
def test_format_number_round_trips(value):
    assert specs.parse_number(specs.format_number(value)) == value


def test_format_number_selects_shortest_form():
    assert [specs.format_number(value) for value in (8 / 255, 0.3, 0.2, 2.0)] == ["8/255", "0.3", "0.2", "2.0"]


@given(
    st.builds(
        PGD,
        steps=st.none() | st.integers(1, 999),
        step_size=st.none() | st.floats(0, 1),
        restarts=st.integers(1, 99),
        loss=st.sampled_from(["ce", "cw"]),
        early_stop=st.booleans(),
    )
)
def test_format_settings_round_trips(attack):
    assert (
        specs.apply_settings(PGD, specs.parse_spec(f"pgd:{specs.format_settings(specs.get_settings(attack))}"))
        == attack
    )


@dataclass
class Settings:
    flag: bool = False
    count: int | None = 1
    scale: float = 1.0
    text: str = ""
    mode: Literal["Fast", 2] | None = None
    sizes: tuple[int, ...] = ()


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        *((f"flag={text}", True) for text in ("true", "YES", "1")),
        *((f"flag={text}", False) for text in ("False", "no", "0")),
        ("count=None", None),
        ("count=+1_000", 1000),
        ("count=\uff13", 3),
        ("scale=2/255", 2 / 255),
        ("scale=3", 3.0),
        ("text=none", "none"),
        ("text=caf\udce9", "caf\udce9"),  # A command-line argument that is not UTF-8.
        ("mode=fAST", "Fast"),
        ("mode=2", 2),
        ("mode=none", None),
    ],
)
def test_apply_settings_converts_text_to_field_type(setting, expected):
    actual = getattr(specs.apply_settings(Settings, specs.parse_spec(f"a:{setting}")), setting.partition("=")[0])
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("flag=maybe", "a: flag must be true or false, got 'maybe'"),
        ("count=2.5", "a: count must be an integer, got '2.5'"),
        ("scale=none", "a: scale must be a number, such as 0.01 or 2/255, got 'none'"),
        ("scale=1/0", "a: scale must be a number, such as 0.01 or 2/255, got '1/0'"),
        ("mode=slow", "a: mode must be one of fast, 2, got 'slow'"),
        ("sizes=3", "a: sizes must be set in Python, as its type is not bool, int, float, str or a Literal, got '3'"),
    ],
)
def test_apply_settings_reports_name_expected_type_and_value(setting, expected):
    with pytest.raises(UsageError) as error:
        specs.apply_settings(Settings, specs.parse_spec(f"a:{setting}"))
    assert str(error.value) == expected
