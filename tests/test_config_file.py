import pytest

from batonserve import BatonError
from batonserve.config_file import read_config


@pytest.mark.parametrize(
    "text", ["port: 1\nmodel:\N{NO-BREAK SPACE}toy\nseed: 2\n", "\nmodel:\N{NO-BREAK SPACE}toy\nseed: 2\n"]
)
def test_a_no_break_space_is_named_with_its_own_line(tmp_path, text):
    (tmp_path / "baton.yaml").write_text(text, "utf-8")
    with pytest.raises(BatonError, match="line 2 has a no-break space"):
        read_config(tmp_path / "baton.yaml")


def test_values_for_the_model_and_its_template_keep_their_types_and_case(tmp_path):
    (tmp_path / "baton.yaml").write_text(
        "hf-overrides:\n  rope_theta: 1e6\n  Name: '12'\n  layers: [1, 2.5, null]\n  day: 2026-01-31\n  tied: no\n"
        "Default-Chat-Template-Kwargs.Enable-It: off\n"
    )
    assert read_config(tmp_path / "baton.yaml") == {
        "hf_overrides": {"rope_theta": 1e6, "Name": "12", "layers": [1, 2.5, None], "day": "2026-01-31", "tied": False},
        "default_chat_template_kwargs.Enable-It": False,
    }


_DOUBLING = "".join(f"  k{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("&a {k: *a}", "contains itself"),
        (f"\n  k0: &a0 [1]\n{_DOUBLING}", "too large"),
        ("{k: 1, k: 2}", "each key out, once"),
    ],
    ids=["loop", "doubling", "twice"],
)
def test_a_nested_value_has_limits(tmp_path, value, message):
    (tmp_path / "baton.yaml").write_text(f"hf-overrides: {value}")
    with pytest.raises(BatonError, match=message):
        read_config(tmp_path / "baton.yaml")
