import os
import stat
import subprocess
import sys

import pytest

from distirl_jax.cli.startup import use_default_cache

VARIABLE = "JAX_COMPILATION_CACHE_DIR"
# Replaces a command with one that compiles a small program.
SCRIPT = """
from distirl_jax.cli import main

def run_command(values):
    import jax
    print(jax.jit(lambda x: 2 * x)(21))

main.COMMANDS["inspect"].run = run_command
main.main(["inspect", "--data=unused"])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="sets XDG_CACHE_HOME")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    environment = {k: x for k, x in os.environ.items() if not k.startswith("JAX_")}
    monkeypatch.setattr(os, "environ", environment | {"XDG_CACHE_HOME": str(tmp_path)})
    return tmp_path / "distirl_jax"


def test_use_default_cache_creates_private_directory_with_size_limit(cache_directory):
    with use_default_cache():
        assert os.environ[VARIABLE] == str(cache_directory)
        assert 0 < int(os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"]) <= 2**30
    assert stat.S_IMODE(cache_directory.stat().st_mode) == 0o700


@pytest.mark.parametrize("value", ["", "elsewhere"])
def test_use_default_cache_changes_nothing_when_user_sets_directory(cache_directory, value):
    os.environ[VARIABLE] = value
    expected = dict(os.environ)
    with use_default_cache():
        assert os.environ == expected
    assert not cache_directory.exists()


@pytest.mark.parametrize("problem", ["file", "shared", "other owner"])
def test_use_default_cache_skips_unusable_directory(cache_directory, monkeypatch, problem):
    if problem == "file":
        cache_directory.touch()
    else:
        cache_directory.mkdir()
        cache_directory.chmod(0o777 if problem == "shared" else 0o700)
    if problem == "other owner":
        monkeypatch.setattr(os, "getuid", lambda: cache_directory.stat().st_uid + 1)
    with use_default_cache():
        assert VARIABLE not in os.environ


def test_main_silently_replaces_truncated_cache_entry(cache_directory):
    environment = os.environ | {
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PLATFORMS": "cpu",
    }

    def run_script():
        command = [sys.executable, "-c", SCRIPT]
        process = subprocess.run(command, env=environment, capture_output=True, check=True)
        assert (process.stdout, process.stderr) == (b"42\n", b"")

    run_script()
    (entry,) = cache_directory.glob("jit__lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:10])
    run_script()
    assert entry.stat().st_size > 10
