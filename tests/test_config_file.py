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
