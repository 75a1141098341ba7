import runpy

import numpy as np
import pandas as pd
import pytest
from absl import app
from absl.testing import flagsaver

import distirl_jax as distirl
from experiments.mujoco import (
    cloning,
    convergence,
    options,
    readings,
    table1,
    table2,
    table3,
    table7,
    table8,
    tasks,
    variants,
)

pytest.importorskip("mujoco")
pytestmark = pytest.mark.filterwarnings("ignore:.*found in sys.modules")

# The packaged demonstrators' mean returns over 500 episodes with sampled actions.
DEMONSTRATOR_RETURNS = {
    "RiskyHalfCheetah-v0": 3091,
    "RiskyWalker2d-v0": 2711,
    "SkewedHalfCheetah-v0": 2583,
}
MINARI_ID = "custom/halfcheetah-v0"


@pytest.fixture(scope="module")
def minari_demos(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("minari")))
        yield distirl.collect("HalfCheetah-v5", MINARI_ID, episodes=1)


@pytest.fixture
def run_script(tmp_path, monkeypatch, capsys):
    """Runs a script with `--quick`, and returns its result file and its output."""

    def run(command):
        name, *arguments = command.split()
        results_path = tmp_path / "results.csv"
        monkeypatch.setattr("sys.argv", [name, "--quick", f"--out={results_path}", *arguments])
        with flagsaver.flagsaver(), pytest.raises(SystemExit) as exit_info:
            runpy.run_module(f"experiments.mujoco.{name}", run_name="__main__")
        assert not exit_info.value.code
        return pd.read_csv(results_path), capsys.readouterr().out

    return run


def assert_normalized_returns(results, output, demonstrator_returns):
    expected = results["return"] / demonstrator_returns
    np.testing.assert_allclose(results["normalized_return"], expected, atol=5e-4)
    assert (results["normalized_return"] < 0.5).all()  # Two updates cannot imitate.
    for value in results["normalized_return"]:
        assert f"| {value:.2f} (1) |" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "last_settings"),
    [
        ("table1", "algorithm=ml_irl"),
        ("table3", "reward_family=deterministic reward_objective=mean"),
        ("table7", "risk=wang:-0.9"),
        ("table8 --columns=HalfCheetah", "algorithm=bc"),
        ("readings --columns=HalfCheetah", "update=update_with_bc_pretraining"),
    ],
)
def test_table_script_normalizes_by_packaged_demonstrator(command, last_settings, run_script):
    results, output = run_script(command)
    assert len(results) == 2
    assert last_settings in results["settings"][1]
    assert_normalized_returns(results, output, results["task"].map(DEMONSTRATOR_RETURNS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    ["table2 --rows=Default,BC", "variants --rows=Default", "cloning --columns=Default,BC"],
)
def test_table_script_normalizes_by_recorded_return(command, minari_demos, run_script):
    results, output = run_script(f"{command} --data={MINARI_ID}")
    assert_normalized_returns(results, output, minari_demos.rewards.sum())


@pytest.mark.slow
def test_extra_data_script_normalizes_by_trained_demonstrator(run_script, tmp_path):
    results, _ = run_script(f"extra_data --train={tmp_path}")
    env_id = "RiskyHalfCheetah-v0"
    (episode,) = tasks.run_policy(distirl.load(tmp_path / env_id), env_id, 1, sample=True)
    expected = results["return"] / sum(episode.rewards)
    np.testing.assert_allclose(results["normalized_return"], expected, atol=1e-3)
    assert results["imitation_weight"].between(0, 1).tolist() == [True] * 2 + [False] * 4


@pytest.mark.slow
def test_figures_script_separates_demonstrator_from_untrained_policy(run_script, tmp_path):
    results, _ = run_script("figures")
    mean_returns = results.groupby("policy")["true_return"].mean()
    assert mean_returns["Demonstrator"] == pytest.approx(3091, abs=300)
    assert mean_returns["Default"] < 500
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_convergence_script_reports_slope_of_two_updates(run_script):
    results, _ = run_script("convergence")
    demos = tasks.load_risky_task("RiskyHalfCheetah-v0", True).demos
    settings = convergence.PRESETS["`paper_literal`"] | tasks.QUICK_SETTINGS
    first, second = convergence.compute_squared_gradient_norms(demos, settings, seed=0)
    assert results["slope"].item() == pytest.approx(np.log2((first + second) / 2 / first), abs=1e-3)


def test_demonstrators_script_finds_only_neutral_agent_unsafe(run_script):
    results, _ = run_script("demonstrators")
    assert results["sampled_return"].item() == pytest.approx(3091, abs=400)
    assert results["sampled_unsafe"].item() < 0.05
    assert results["neutral_unsafe"].item() > 0.5


@pytest.mark.parametrize(
    "table", [table1, table2, table3, table7, table8, cloning, readings, variants]
)
def test_build_cells_returns_distinct_cells_with_valid_settings(table):
    cells = table.build_cells()
    assert len({(cell.row, cell.column) for cell in cells}) == len(cells)
    assert len({str(cell.key) for cell in cells}) == len(cells)
    for cell in cells:
        distirl.Config(**tasks.split_settings(cell.settings)[0])


def test_parse_sources_infers_environment_unless_given():
    sources = options.parse_sources(["a/halfcheetah-v0", "b/robot-v0=Ant-v5"], "mixed.npz")
    assert sources == {
        "a/halfcheetah-v0": ("a/halfcheetah-v0", "HalfCheetah-v5", "mixed.npz"),
        "b/robot-v0": ("b/robot-v0", "Ant-v5", None),
    }
    with pytest.raises(app.UsageError, match="b/robot-v0=ENV_ID"):
        options.parse_sources(["b/robot-v0"], None)


def test_fit_log_log_slope_recovers_known_rate():
    squared_norms = np.diff(np.sqrt(np.arange(2001)))  # Their running mean is 1 / √K.
    assert convergence.fit_log_log_slope(squared_norms) == pytest.approx(-0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "row_count"),
    [
        ("simulator --methods=distirl", 1),
        ("transfer --agents=policy --agents=learned", 2),
        ("graded_risk --methods=averse --methods=true", 2),
    ],
)
def test_simulator_script_writes_row_for_each_method(run_script, command, row_count):
    results, output = run_script(command)
    assert len(results) == row_count
    assert output.count("(1)") == row_count
