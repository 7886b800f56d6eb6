"""The command line starts quickly, as it loads a command's libraries only to run that command."""

import subprocess
import sys


def test_declaring_every_command_imports_no_heavy_library():
    code = "import sys, regrow.cli.main, regrow.cli.commands; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "typer" in loaded
    assert not loaded & {"torch", "prefect", "boto3", "matplotlib"}
