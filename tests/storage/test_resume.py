"""Local runs that are interrupted, killed, damaged or out of disk space."""

import contextlib
import dataclasses
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.pytrees import to_arrays
from experiments import killed_runs
from tests import problems

DEMOS, CONFIG = problems.make_choice_demos(), problems.make_config(steps=500, held_out=0.2)


def fit(out, config=CONFIG, demos=DEMOS, **options):
    return distirl.fit(demos, config, out=out, **options)


def call_at_step(step, function):
    return lambda progress: function() if progress.step == step else None


def assert_models_equal(actual, expected):
    jax.tree.map(
        np.testing.assert_array_equal, to_arrays(actual.agents), to_arrays(expected.agents)
    )
    assert actual.diagnostics == expected.diagnostics


def get_largest_data_file(directory):
    return max(directory.glob("d/*"), key=lambda path: path.stat().st_size)


def flip_bit(directory):
    path = get_largest_data_file(directory)
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


@contextlib.contextmanager
def limit_file_size(byte_count):
    """Makes larger writes fail, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return tmp_path_factory.mktemp("finished_run")


@pytest.fixture(scope="module")
def expected(finished_run):
    """The model of an uninterrupted run in `finished_run`."""
    return fit(finished_run, resume=True, checkpoint_every=200)


@pytest.fixture
def copied_run(finished_run, expected, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_resume_starts_from_step_0_when_directory_is_empty(expected):
    assert expected.run_info["resumed_from_step"] == 0
    assert_models_equal(expected, distirl.fit(DEMOS, CONFIG))


def test_resume_loads_model_when_run_is_finished(finished_run, expected):
    model = fit(finished_run, resume=True, on_progress=pytest.fail)
    assert model.run_info == expected.run_info
    assert_models_equal(model, expected)


def test_fit_saves_current_chunk_on_sigint(expected, tmp_path, request):
    # A shell starts background jobs with SIGINT ignored.
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path, on_progress=call_at_step(200, lambda: signal.raise_signal(signal.SIGINT)))
    with pytest.raises(distirl.DistIRLError, match="not finished; resume it"):
        distirl.load(tmp_path)
    model = fit(tmp_path, resume=True, checkpoint_every=130)
    assert model.run_info["resumed_from_step"] == 200
    assert_models_equal(model, expected)


def test_resume_repeats_no_metric_rows_after_crashes(finished_run, expected, tmp_path):
    def crash_in_diagnostic(_, step, __):
        if step == 300:
            raise SystemExit

    with pytest.raises(SystemExit):
        fit(tmp_path, checkpoint_every=200, on_progress=problems.make_crash_callback(400))
    with (tmp_path / "metrics.csv").open("a") as file:
        file.write("5")
    with pytest.raises(SystemExit):
        fit(tmp_path, resume=True, checkpoint_every=200, on_check=crash_in_diagnostic)
    (tmp_path / "weights").mkdir()
    steps = []
    model = fit(tmp_path, resume=True, on_check=lambda _, step, __: steps.append(step))
    assert steps == [300, 400, 500]
    assert_models_equal(model, expected)
    assert (tmp_path / "metrics.csv").read_text() == (finished_run / "metrics.csv").read_text()


@pytest.mark.slow
def test_resume_continues_exact_fit(tmp_path):
    config = distirl.Config(algorithm="exact", steps=100, held_out=0, bootstrap=0)
    with pytest.raises(SystemExit):
        fit(tmp_path, config, checkpoint_every=3, on_progress=problems.make_crash_callback(6))
    model = fit(tmp_path, config, resume=True)
    assert model.run_info["resumed_from_step"] == 3
    assert_models_equal(model, distirl.fit(DEMOS, config))


def test_fit_keeps_last_checkpoint_when_disk_is_full(expected, tmp_path):
    with contextlib.ExitStack() as stack, pytest.raises(distirl.DistIRLError, match="cannot write"):
        fill_disk = call_at_step(400, lambda: stack.enter_context(limit_file_size(1000)))
        fit(tmp_path, checkpoint_every=200, on_progress=fill_disk)
    model = fit(tmp_path, resume=True)
    assert model.run_info["resumed_from_step"] == 200
    assert_models_equal(model, expected)


def test_save_can_be_retried_when_disk_was_full(expected, tmp_path):
    with limit_file_size(1000), pytest.raises(distirl.DistIRLError, match="cannot write"):
        expected.save(tmp_path)
    expected.save(tmp_path)
    assert_models_equal(distirl.load(tmp_path), expected)


def test_load_raises_when_weights_have_flipped_bit(copied_run):
    flip_bit(copied_run / "weights")
    with pytest.raises(distirl.DistIRLError, match=r"damaged: .*weights/d/\w+ does not match"):
        distirl.load(copied_run)


def test_resume_uses_intact_checkpoint_when_later_files_are_damaged(copied_run, expected):
    flip_bit(copied_run / "weights")
    flip_bit(copied_run / "checkpoints/fit/500")
    with pytest.warns(UserWarning, match="rebuilding it|skipping damaged checkpoint"):
        model = fit(copied_run, resume=True)
    assert model.run_info["resumed_from_step"] == 400
    assert_models_equal(distirl.load(copied_run), expected)


def test_resume_raises_when_damaged_model_has_no_checkpoint(copied_run):
    flip_bit(copied_run / "weights")
    shutil.rmtree(copied_run / "checkpoints")
    with pytest.raises(distirl.DistIRLError, match="is damaged"):
        fit(copied_run, resume=True)


def test_command_prints_one_line_when_weights_without_checksums_are_truncated(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/v2_gripper", tmp_path / "run")
    get_largest_data_file(run / "weights").write_bytes(b"truncated")
    command = [sys.executable, "-m", "distirl_jax", "report", f"--run={run}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, "is damaged" in line) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": False}, "not empty"),
        ({"seed": 3}, "seed=0, not 3"),
        ({"config": dataclasses.replace(CONFIG, discount=0.5)}, "discount=0.99, not 0.5"),
        ({"demos": dataclasses.replace(DEMOS, actions=DEMOS.actions[::-1])}, "other data"),
        ({"episodes": 3}, "episodes=40, not 3"),
        ({"test_data": DEMOS.first(3)}, "other test_data"),
        ({"distortion": np.square}, "custom_components.*distortion=None"),
    ],
)
def test_fit_changes_no_file_when_directory_has_another_run(copied_run, options, message):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in copied_run.rglob("*")}

    modification_times = get_modification_times()
    with pytest.raises(distirl.DistIRLError, match=message):
        fit(copied_run, **{"resume": True} | options)
    assert get_modification_times() == modification_times


def test_fit_raises_when_output_directory_is_locked(tmp_path):
    with pytest.raises(distirl.DistIRLError, match="still running"):
        fit(tmp_path, on_progress=lambda _: fit(tmp_path, resume=True))


def test_train_command_resumes_after_sigterm(tmp_path, monkeypatch, capsys):
    table = pd.DataFrame({"episode": 0, "state": DEMOS.observations, "action": DEMOS.actions})
    table.to_csv(tmp_path / "demos.csv", index=False)
    preempt = call_at_step(200, lambda: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(
        "distirl_jax.training.progress.open_progress_bar", lambda: contextlib.nullcontext(preempt)
    )
    command = ["train", f"--data={tmp_path}/demos.csv", f"--out={tmp_path}/run"]
    command += ["--algorithm=bc", "--steps=300", "--batch_size=64", "--held_out=0"]
    with pytest.raises(SystemExit) as exit_info:
        main(command)
    assert (exit_info.value.code, "--resume" in capsys.readouterr().err) == (143, True)
    main([*command, "--resume"])
    assert distirl.load(tmp_path / "run").run_info["resumed_from_step"] == 200


@pytest.mark.slow
def test_train_command_resumes_bit_for_bit_after_sigkill():
    flags = [*killed_runs.TRAINING_FLAGS, "--held_out=0", "--steps=1500"]
    row = killed_runs.measure_resumption(0, kill_count=1, max_timeout=0.5, training_flags=flags)
    assert (row["kills"], row["identical"]) == (1, True)
