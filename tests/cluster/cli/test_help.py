import re

from typer.testing import CliRunner

from batonserve.cluster.cli.main import app


def test_the_help_lists_serve_first():
    listing = CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]
    commands = re.findall(r"^  (\S+)", listing, re.MULTILINE)
    assert commands[0] == "serve"
    assert {"status", "plan", "bench"} < set(commands)
