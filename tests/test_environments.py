import pytest

from distirl_jax.environments import make_env


def test_make_env_suppresses_mujoco_warnings_and_log_file(tmp_path, monkeypatch, capfd):
    pytest.importorskip("mujoco")
    monkeypatch.chdir(tmp_path)
    make_env("HalfCheetah-v5").close()
    assert (capfd.readouterr(), list(tmp_path.iterdir())) == (("", ""), [])
