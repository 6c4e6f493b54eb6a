import re
import tomllib
from pathlib import Path

from typer.testing import CliRunner

from batonserve.cluster.cli.main import app


def test_the_help_lists_serve_first():
    listing = CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]
    commands = re.findall(r"^  (\S+)", listing, re.MULTILINE)
    assert commands[0] == "serve"
    assert {"status", "plan", "bench"} < set(commands)


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"{project['version']}\n")
