import pytest

from experiments.benchmarks.commands import Command, measure_commands

# Fails unless the cache directory holds the given number of files, and then adds one.
SCRIPT = """
import os, sys, tempfile
directory = os.environ["XDG_CACHE_HOME"]
assert "JAX_COMPILATION_CACHE_DIR" not in os.environ
assert len(os.listdir(directory)) == int(sys.argv[1])
tempfile.mkstemp(dir=directory)
"""


def test_measure_commands_keeps_cache_only_for_warm_command(tmp_path):
    commands = [Command("cold", ["-c", SCRIPT, "0"]), Command("warm", ["-c", SCRIPT, "1"], True)]
    results = measure_commands(commands, 2, tmp_path)
    assert results["command"].tolist() == ["cold", "warm"]
    assert results["ratio"][1] == pytest.approx(results["seconds"][1] / results["seconds"][0])


def test_measure_commands_raises_when_command_fails(tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)broken failed.*ZeroDivisionError"):
        measure_commands([Command("broken", ["-c", "1 / 0"])], 1, tmp_path)
