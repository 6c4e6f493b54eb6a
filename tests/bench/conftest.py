import pytest

CLEAN = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 10:00:00,30,4\n2024-01-01 10:00:01,7,12\n"


@pytest.fixture
def trace(tmp_path):
    def write(change=lambda text: text):
        (tmp_path / "trace.csv").write_text(change(CLEAN))
        return tmp_path / "trace.csv"

    return write
