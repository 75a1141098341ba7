"""`--config`, `--flagfile` and `--resume`, and the flags that a run records for them."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import distirl_jax as distirl
from distirl_jax.cli import flags, run_records, train
from distirl_jax.cli.main import main
from tests import problems

STORED = Path(__file__).parents[1] / "stored"
TOML = """\
data = "demos.csv"
seeds = 2
anchor = false
discount = 0.9
critic_layers = [8, 4]
state_columns = ["x", "y"]
action_bounds = [[-1, 1], [0, 2]]
group_risk = { a = "neutral", b = "cvar:0.5" }

[sweep]
risk = ["neutral", "cvar:0.1"]
policy_layers = [[8, 8], [4]]
"""
TOML_FLAGS = {
    "data": "demos.csv",
    "seeds": 2,
    "anchor": False,
    "discount": 0.9,
    "critic_layers": ["8", "4"],
    "state_columns": "x,y",
    "action_bounds": "-1:1,0:2",
    "group_risk": ["a=neutral", "b=cvar:0.5"],
    "sweep": ["risk=neutral,cvar:0.1", "policy_layers=8x8,4"],
}
SMALL = "--steps=5 --batch_size=64 --quantiles=8 --risk=cvar:0.125 --critic_layers=16"


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("distirl_jax.reports.page.write_report", lambda _, out: out)  # It is slow.


@pytest.fixture
def record_flags(monkeypatch):
    """Returns a function that parses a `train` command, and returns the flags that it records."""
    commands = []
    monkeypatch.setattr(
        train, "run", lambda x: commands.append(run_records.build_command(x, ["out", "config"]))
    )

    def record(line):
        main(["train", "--out=unused", *line.split()])
        return commands[-1].description["flags"]

    return record


def get_error(capsys, line):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(line.split())
    (error,) = capsys.readouterr().err.splitlines()
    return error


def write_choices(path, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"room": rng.choice(["hall", "nest"], 200), "action": rng.choice(["a", "b"], 200)}
    pd.DataFrame(columns | {"episode": np.arange(200) // 20}).to_csv(path, index=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_config_converts_toml_values_to_flags(record_flags, encoding):
    Path("a.toml").write_text(TOML, encoding, newline="\r\n")
    assert record_flags("--config=a.toml") == TOML_FLAGS


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("--anchor --seeds=1", {"anchor": True, "seeds": 1}),
        ("--group_risk=b=neutral", {"group_risk": ["b=neutral", "a=neutral"]}),
        ("--risk=wang:1", {"risk": "wang:1", "sweep": ["policy_layers=8x8,4"]}),
        ("--sweep=risk=wang:1", {"sweep": ["risk=wang:1", "policy_layers=8x8,4"]}),
        (
            "--sweep=discount=0,0.5",
            {"discount": None, "sweep": ["discount=0,0.5", *TOML_FLAGS["sweep"]]},
        ),
    ],
)
def test_flags_override_config(record_flags, line, changes):
    Path("a.toml").write_text(TOML)
    expected = {name: x for name, x in (TOML_FLAGS | changes).items() if x is not None}
    assert record_flags(f"{line} --config=a.toml") == expected


@pytest.mark.parametrize("first_line", ["# A comment", "--seed=0"])
def test_flagfile_is_expanded_in_place(record_flags, first_line):
    text = f"{first_line}\n--data=my demos.csv\n\n--seed=1\n--seeds=2\n"
    Path("a.txt").write_text(text, "utf-8-sig", newline="\r\n")
    expected = {"data": "my demos.csv", "seed": 1, "seeds": 3}
    assert record_flags("--flagfile=a.txt --seeds=3") == expected


def test_build_command_makes_only_input_paths_absolute(record_flags, tmp_path):
    for name in ("demos", "counted", "neutral"):
        Path(name).mkdir()
    line = "--data=demos --transitions=counted --risk=neutral --extra_data=mine/hopper-v0"
    assert record_flags(line) == {
        "data": str(tmp_path / "demos"),
        "transitions": "counted",
        "risk": "neutral",
        "extra_data": "mine/hopper-v0",
    }


def test_build_command_records_new_flag_without_credentials(record_flags, monkeypatch):
    monkeypatch.setattr(flags, "define_mdp_flags", lambda x: flags.define_flag(x, "new", str, "A"))
    recorded = record_flags("--data=x --new=https://name:p@ss/w#rd@example.invalid/a?token=secret")
    assert recorded["new"] == "https://example.invalid/a"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "stpes = 3", "a.toml: unknown flag 'stpes'; the closest is 'steps'"),
        ("a.toml", "steps = 1.5", "a.toml: flag --steps=1.5"),
        ("a.toml", "steps: 3", "is not valid TOML"),
        ("a.toml", "config = 'a.toml'", "cannot include another"),
        ("a.toml", "steps = 3", "--data is required"),
        ("a.toml", None, "a.toml: no such file"),
        ("", None, "neither a file nor the directory of a run"),
        ("a.json", '{"format_version": 3}', "records no command"),
        ("a.json", '{"format_version": 4, "run_info": {"replanned": []}}', "a replanned model"),
        ("a.json", "[]", "is not a run's run.json"),
        ("a.json", '{"format_version": 99}', "newer distirl_jax"),
    ],
)
def test_invalid_config_prints_one_line(capsys, name, text, message):
    if text is not None:
        Path(name).write_text(text)
    assert message in get_error(capsys, f"train --config={name} --out=run")


def test_config_of_earlier_release_supplies_settings_but_requires_sources(record_flags, capsys):
    config = f"--config={STORED}/v3_extra_vv/run.json"
    assert "add --data and --extra_data" in get_error(capsys, f"train {config} --out=run")
    stored = distirl.load(STORED / "v3_extra_vv")
    recorded = record_flags(f"{config} --data=a --extra_data=b")
    assert (recorded["steps"], recorded["risk"]) == (stored.config.steps, stored.config.risk)
    assert recorded["seeds"] == len(stored.run_info["seeds"])


@pytest.mark.slow
def test_config_of_python_run_repeats_it_when_given_data(capsys):
    write_choices("demos.csv")
    demos = distirl.load_demonstrations("demos.csv", state_columns="room")
    distirl.fit(demos, problems.make_config(), seed=3, out="run")
    for line in ("--config=run/run.json --out=new", "--out=run --resume"):
        assert "records no command" in get_error(capsys, f"train {line}")
    main(["train", "--config=run", "--out=new", "--data=demos.csv", "--state_columns=room"])
    assert "warning" not in capsys.readouterr().err
    problems.assert_same_run("new", "run")


@pytest.mark.slow
def test_resume_and_config_find_inputs_and_detect_changes(tmp_path, monkeypatch, capsys):
    write_choices("demos.csv")
    write_choices("extra.csv", seed=1)
    line = f"--data=demos.csv --extra_data=extra.csv --state_columns=room --held_out=0 {SMALL}"
    main(f"train {line} --steps=200 --seeds=2 --out=expected".split())
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        crash = contextlib.nullcontext(problems.make_crash_callback(200))
        patch.setattr("distirl_jax.training.progress.open_progress_bar", lambda: crash)
        main(["train", "--config=expected/run.json", "--checkpoint_every=100", "--out=run"])
    monkeypatch.chdir("expected")
    main(["train", "--out=../run", "--resume"])
    monkeypatch.chdir(tmp_path)
    assert distirl.load("run").run_info["resumed_from_step"] == 100
    problems.assert_same_run("run", "expected")

    shutil.move("demos.csv", "moved.csv")
    assert "give --data its new location" in get_error(capsys, "train --out=run --resume")
    main(["train", "--out=run", "--resume", "--data=moved.csv"])
    recorded = json.loads(Path("run/start.json").read_text())["command"]["flags"]
    assert recorded["data"] == str(tmp_path / "moved.csv")

    write_choices("demos.csv", seed=2)
    error = get_error(capsys, "train --config=expected/run.json --out=new")
    assert "cannot repeat" in error and "other data" in error and not Path("new").exists()
    main(["train", "--config=expected/run.json", "--out=new", "--data=demos.csv"])
    assert "warning: this run differs" in capsys.readouterr().err


@pytest.mark.slow
def test_config_repeats_whole_sweep_or_one_of_its_runs(capsys):
    write_choices("demos.csv")
    line = f"--data=demos.csv --state_columns=room --sweep=discount=0.5,0.9 {SMALL}"
    main(f"train {line} --out=sweep".split())
    capsys.readouterr()
    main(["train", "--config=sweep", "--out=new", "--json"])
    rows = json.loads(capsys.readouterr().out)["runs"]
    assert [row["discount"] for row in rows] == [0.5, 0.9]
    for name in (row["folder"] for row in rows):
        problems.assert_same_run(f"new/{name}", f"sweep/{name}")
    main(["train", "--config=sweep/1_discount=0.9/run.json", "--out=single"])
    single, expected = distirl.load("single"), distirl.load("sweep/1_discount=0.9")
    assert single.config == expected.config
    problems.assert_close(single, expected)  # A sweep's batched products may round differently.
