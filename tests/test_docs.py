import dataclasses
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.config import PRESETS
from experiments import reference, report

ROOT_DIRECTORY = Path(__file__).parents[1]
DOC_PATHS = sorted(report.DOCS_DIRECTORY.glob("*.md"))


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs a page's code blocks in a temporary directory, and returns their global variables."""
    monkeypatch.chdir(tmp_path)

    def run(page, languages="python"):
        namespace, text = {}, (ROOT_DIRECTORY / page).read_text("utf-8")
        for language, block in re.findall(rf"```({languages})\n(.*?)```", text, re.DOTALL):
            if language == "python":
                exec(block, namespace)
            else:
                for line in block.splitlines():
                    main(shlex.split(line, comments=True)[1:])
        return namespace

    return run


@pytest.mark.parametrize("path", DOC_PATHS, ids=lambda path: path.name)
def test_page_equals_generated_text(path):
    assert path.read_text("utf-8") == report.generate_page(path), "run python -m experiments.report"


def test_generate_page_ignores_existing_reference(tmp_path):
    path = tmp_path / "reference.md"
    expected = report.generate_page(path)
    path.write_text(f"{expected}| `--stale` | | |\n", "utf-8")
    assert report.generate_page(path) == expected


def test_generate_page_replaces_every_line_of_stale_table(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("<!-- table: start_up -->\n| stale\n  row |\n| stale |\n\nText.\n", "utf-8")
    table = report.TABLE_FORMATTERS["start_up"]()
    assert report.generate_page(path) == f"<!-- table: start_up -->\n{table}\n\nText.\n"


def test_reference_lists_each_setting_once():
    text = (report.DOCS_DIRECTORY / "reference.md").read_text("utf-8")
    listed_names = re.findall(r"^\| `--(\w+)", text.partition("\n## Settings\n")[2], re.MULTILINE)
    assert sorted(listed_names) == sorted(
        field.name for field in dataclasses.fields(distirl.Config)
    )


def test_format_entry_has_signature_and_joins_continuation_lines():
    def scale(values: np.ndarray, *, factor: float = 2.0):
        """Scales values.

        Args:
          values: An array,
            of any shape: even empty.
          factor: A scalar.

        Returns:
          The product.
        """

    assert reference.format_entry("scale", scale).splitlines() == [
        *("**`scale`**`(values, *, factor=2.0)`", "", "Scales values.", ""),
        "- `values`: An array, of any shape: even empty.",
        "- `factor`: A scalar.",
        "- Returns: The product.",
    ]


def test_index_links_to_every_page():
    text = (report.DOCS_DIRECTORY / "README.md").read_text("utf-8")
    assert {*re.findall(r"\((\w+\.md)\)", text), "README.md"} == {path.name for path in DOC_PATHS}


def test_relative_links_have_targets():
    def get_anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for path in [*ROOT_DIRECTORY.glob("*.md"), *DOC_PATHS]:
        for link in re.findall(r"\]\((?!http)(.*?)\)", path.read_text("utf-8")):
            relative_path, _, anchor = link.partition("#")
            target = path.parent / (relative_path or path.name)
            assert target.exists(), f"{path.name}: {link}"
            assert not anchor or anchor in get_anchors(target), f"{path.name}: {link}"


@pytest.mark.slow
def test_quick_start_and_readme_learn_demonstrated_action(run_examples, monkeypatch):
    monkeypatch.setitem(PRESETS, "default", {"steps": 100, "policy_layers": (32,)})
    variables = run_examples("docs/quickstart.md", "python|sh")
    assert variables["action"] == pytest.approx([-0.4, 0.4], abs=0.2)

    variables = run_examples("README.md")  # It reads the quick start's demonstrations.
    assert variables["reward"].mean.shape == (200,)
    assert variables["model"].act([0.2, -0.2]) == pytest.approx([-0.4, 0.4], abs=0.2)


@pytest.mark.slow
def test_sweep_example_has_row_for_each_run(run_examples):
    variables = run_examples("docs/scaling.md")
    assert len(variables["result"].table) == 20
    assert variables["model"].act(0) == "a"


@pytest.mark.slow
def test_custom_components_guide_learns_demonstrated_action(run_examples):
    variables = run_examples("docs/extending.md")
    assert variables["model"].act(0) == "a"
    assert variables["states"].step.tolist() == [200] * 3


@pytest.mark.slow
def test_sequence_guide_writes_figures_and_predicts_direction(run_examples):
    variables = run_examples("docs/sequences.md", "python|sh")
    assert distirl.load("runs/mice").diagnostics["verdict"] == "prior only"
    assert list(Path("figures").rglob("*.pdf"))
    assert Path("distirl-compare/compare.png").exists()
    assert variables["state"] == "2>3"
    assert variables["model"].action_log_prob("2>3", 4) == pytest.approx(-0.105, abs=0.03)


@pytest.mark.slow
def test_exact_fit_example_recovers_goal_coefficient(run_examples):
    goal = run_examples("docs/exact.md")["model"].coefficients.loc["goal"]
    assert goal["ci_low"] < 1 < goal["ci_high"]


@pytest.mark.slow
def test_identifiability_and_replanning_examples_find_high_variance_goal(run_examples):
    variables = run_examples("docs/identifiability.md")
    risky_std, safe_std = variables["model"].reward([4, 24], "stay").std
    assert risky_std > safe_std + 0.5
    assert variables["contrast"].p_value < 0.01

    averse_model = run_examples("docs/simulator.md")["averse_model"]  # It loads the run above.
    assert averse_model.act(14) == "down"  # State 14 is halfway between the goals.
