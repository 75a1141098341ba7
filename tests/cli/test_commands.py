import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.cli.results import Result
from tests import problems

SMALL = ["--steps=150", "--batch_size=32", "--quantiles=4", "--critic_layers=8,8"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Demonstrations with CartPole's spaces, and a run trained on them by the real entry point."""
    directory = tmp_path_factory.mktemp("cli")
    observations = np.random.default_rng(0).normal(size=(200, 4))
    arrays = {"observations": observations, "actions": 1 * (observations[:, 3] > 0)}
    np.savez(directory / "demos.npz", **arrays, timeouts=np.arange(200) % 50 == 49)
    np.savez(directory / "unmarked.npz", **arrays)
    flags = ["--data=demos.npz", "--out=run", "--seeds=2", "--seed=7", "--episodes=3", *SMALL]
    command = [sys.executable, "-m", "distirl_jax", "train", *flags, "--preset=paper", "--anchor"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
    (directory / "stdout").write_text(process.stdout)
    (directory / "stderr").write_text(process.stderr)
    return directory


@pytest.fixture(autouse=True)
def change_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


def test_train_writes_model_metrics_and_report(directory):
    model = distirl.load("run")
    assert (model.run_info["seeds"], model.run_info["transitions"]) == ([7, 8], 150)
    config = model.config
    assert (config.backup, config.anchor, config.critic_layers) == ("return", True, (8, 8))

    metrics = pd.read_csv("run/metrics.csv")
    assert metrics[["step", "seed"]].values.tolist() == [[100, 7], [100, 8], [150, 7], [150, 8]]
    assert metrics["dominance_violation"].notna().all()
    (events,) = (directory / "run/tensorboard").iterdir()
    assert b"dominance_violation/seed_8" in events.read_bytes()
    assert (directory / "stdout").read_text().endswith("Saved to run\nReport: run/report.html\n")
    progress = (directory / "stderr").read_text()
    assert "150/150" in progress and "step/s" in progress and "orbax" not in progress


def run_json(capsys, line):
    """Runs a command with `--json`, and parses all of its stdout as strict JSON."""
    main([*line.split(), "--json"])
    return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_train_repeats_run_bit_for_bit_from_other_directory(
    directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    result = run_json(capsys, f"train --config={directory}/run/run.json --out=new")
    problems.assert_same_run(tmp_path / "new", directory / "run")
    assert (result["report"], result["run_info"]["seeds"]) == ("new/report.html", [7, 8])
    assert result["diagnostics"]["held_out"] == distirl.load("new").diagnostics["held_out"]


def test_only_run_and_start_files_contain_absolute_paths(directory, tmp_path, capsys):
    result = run_json(capsys, f"export --run={directory}/run --out={tmp_path}/exported")
    assert "policy.jax" in result["files"]
    distirl.load("run").save(tmp_path / "saved")
    paths = [x for x in (*(directory / "run").rglob("*"), *tmp_path.rglob("*")) if x.is_file()]
    private = [x for x in paths if str(directory).encode() in x.read_bytes()]
    assert sorted(private) == [directory / "run/run.json", directory / "run/start.json"]


def test_evaluate_prints_returns_in_environment(capsys):
    line = "evaluate --run=run --env=CartPole-v1 --episodes=3"
    expected = distirl.evaluate(distirl.load("run"), "CartPole-v1", episodes=3)
    actual = run_json(capsys, line)["evaluation"]
    assert (actual["returns"], actual["iqm"]) == (expected.returns.tolist(), expected.iqm)
    main(line.split())
    lines = [" ".join(text.split()) for text in capsys.readouterr().out.splitlines()]
    assert lines[0] == f"Mean return: {expected.mean:.1f}, over 3 episode(s) of each of 2 seeds"
    assert f"seed 8 {expected.returns[1].mean():.1f} {expected.returns[1].std():.1f}" in lines


@pytest.mark.parametrize(
    ("line", "key", "expected"),
    [
        ("inspect --data=demos.npz", "truncated", 4),
        ("inspect --config=run", "steps", 200),
        ("score --run=run --config=run/run.json --out=json.csv", "episodes", 4),
    ],
)
def test_json_flag_prints_result(capsys, line, key, expected):
    assert run_json(capsys, line)[key] == expected


def test_json_flag_moves_other_output_to_stderr_and_replaces_nan(monkeypatch, capsys):
    def run(_):
        print("progress")
        table = pd.DataFrame({"name": ["é"], "gain": [np.nan]})
        return Result("", {"table": table, "values": np.float32([0.5, -np.inf]), "x": np.int64(1)})

    monkeypatch.setattr("distirl_jax.cli.demo.run", run)
    expected = {"table": [{"name": "é", "gain": None}], "values": [0.5, None], "x": 1}
    assert run_json(capsys, "demo") == expected


def test_evaluate_prints_metrics_on_recorded_episodes(capsys):
    main(["evaluate", "--run=run", "--data=demos.npz"])
    printed = capsys.readouterr().out
    metrics = distirl.assess(distirl.load("run"), distirl.load_demonstrations("demos.npz")).held_out
    assert (
        "3 episode(s) that match the training data" in printed
        and f"{metrics['baseline_action_error']:.4f}" in printed
    )


def test_score_writes_model_outputs_for_each_step():
    main(["score", "--run=run", "--data=demos.npz", "--out=new/scores.csv"])
    table, demos = pd.read_csv("new/scores.csv"), distirl.load_demonstrations("demos.npz")
    model, pairs = distirl.load("run"), (demos.observations, demos.actions)
    assert table.loc[51, ["episode", "step"]].tolist() == [1, 1]
    np.testing.assert_allclose(table["reward_q05"], model.reward(*pairs).quantile(0.05), rtol=1e-6)
    np.testing.assert_allclose(table["action_log_prob"], model.action_log_prob(*pairs), rtol=1e-6)


def test_help_lists_only_the_commands_own_flags(capsys):
    main(["evaluate", "--help"])
    text = capsys.readouterr().out
    assert "--env" in text and "--steps" not in text


def test_train_help_groups_flags_by_settings_class(capsys):
    main(["train", "--help"])
    sections = {x.splitlines()[0]: x for x in capsys.readouterr().out.split("\n\n") if x}
    assert "--discount=0.99" in sections["The model of the demonstrator:"]
    assert "--episode_length" in sections["Reading the data:"]
    assert "--out" in sections["Flags:"] and "--discount" not in sections["Flags:"]


def test_compare_accepts_run_directories_that_contain_commas(capsys):
    shutil.copytree("run", "risk=a,steps=1")
    result = run_json(capsys, "compare --runs=run --runs=risk=a,steps=1 --out=comparison")
    assert [row["run"] for row in result["runs"]] == ["run", "risk=a,steps=1"]
    assert pd.read_csv("comparison/compare.csv")["run"].tolist() == ["run", "risk=a,steps=1"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "unknown command"),
        ("train --data=demos.npz", "--out is required"),
        ("train demos.npz --data=x --out=output", "unexpected argument"),
        ("train --data=demos.npz --out=output --stpes=3", "stpes"),
        ("train --data=demos.npz --out=output --risk=cvar:7", "cvar level"),
        ("train --data=demos.npz --out=output --seeds=0", "seeds=0"),
        ("train --data=demos.npz --out=output --reward_range=a,b", "list of float"),
        ("train --data=absent.npz --out=output", "absent.npz"),
        ("train --data=unmarked.npz --out=output", "--episode_length"),
        ("train --data=demos.npz --out=run", "not empty"),
        ("train --out=output --resume", "no run to resume"),
        ("train --out=run --resume --risk=neutral", "risk=cvar:0.05, not neutral"),
        ("train --data=demos.npz --out=output --noanchor=1", "does not take an argument"),
        ("evaluate --run=output --env=CartPole-v1", "holds no model"),
        ("evaluate --run=run", "give --env"),
        ("evaluate --run=run --data=demos.npz --episodes=1", "--episodes needs --env"),
        ("compare --runs=run --out=output", "two runs or more"),
        ("report --run=run --figures=gif", "figures='gif'"),
        ("score --run=run --data=demos.npz --out=demos.npz", "already exists"),
    ],
)
def test_invalid_input_prints_one_line_and_leaves_nothing(directory, capsys, line, message):
    with pytest.raises(SystemExit) as exit_info:
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    assert (exit_info.value.code, message in error) == (2, True), error
    assert not (directory / "output").exists()
