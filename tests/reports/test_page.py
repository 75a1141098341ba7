import base64
import dataclasses
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import distirl_jax as distirl
from distirl_jax.cli.main import main
from distirl_jax.inference import queries
from tests import problems

SPECIAL_LABELS = [
    "<script>document.title='hacked'</script>",
    '"><img src=x onerror=alert(1)>',
    "$\\frac{$",
    "{{ 7*7 }}",
    "_a\x07,b",
    "=立つ",
]
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    rng, out = np.random.default_rng(0), tmp_path_factory.mktemp("run") / "a&b"
    states = rng.choice(SPECIAL_LABELS, 600)
    demos = distirl.Demonstrations.from_arrays(
        states,
        np.where(
            states == SPECIAL_LABELS[0], SPECIAL_LABELS[1], rng.choice(SPECIAL_LABELS[:2], 600)
        ),
        groups=np.repeat(SPECIAL_LABELS[1:3], 300),
        subjects=np.repeat([f"patient {i}" for i in range(6)], 100),
        episode_length=50,
    )
    distirl.fit(
        demos,
        problems.make_config(steps=200, held_out=0.3, reward_family="skew_normal"),
        seeds=2,
        out=out,
    )
    distirl.report(out)
    return out


@pytest.mark.skipif(BROWSER is None, reason="no Chromium on the PATH")
@pytest.mark.slow
def test_report_opens_in_browser_without_requests_or_script_execution(run):
    events, requests = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER, args=OFFLINE).new_page()
        for kind in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(kind, lambda event: events.append(event))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run / "report.html").as_uri())
        assert events == [] and [x for x in requests if not x.startswith("data:")] == [page.url]
        assert page.title().startswith("a&b") and page.locator("script").count() == 0
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) >= 5 and min(widths) > 300
        assert all(label in page.inner_text("body") for label in SPECIAL_LABELS[:4])


def test_report_escapes_labels_in_page_and_figures(run):
    page = (run / "report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "://" not in page
    drawing = ElementTree.fromstring(base64.b64decode(re.search('base64,(.*?)"', page)[1]))
    texts = set(drawing.itertext())
    assert {*SPECIAL_LABELS[2:4], "=立つ", "_a ,b"} <= texts


def test_report_leads_with_risk_adjusted_reward_and_names_no_subject(run):
    page = (run / "report.html").read_text("utf-8")
    assert "prior only" in page and "does not identify these widths" in page
    model = distirl.load(run)
    figures = distirl.plot_rewards(model), distirl.plot_densities(model)
    titles = [panel.get_title().partition("\n")[0] for figure in figures for panel in figure.axes]
    assert titles == ["Risk-adjusted reward", "Highest risk-adjusted", "Lowest risk-adjusted"]
    assert "patient" not in page + (run / "diagnostics.json").read_text("utf-8")


def test_plot_rewards_masks_only_unvisited_cells(run):
    model = distirl.load(run)
    actual = distirl.plot_rewards(model).axes[0].images[0].get_array()
    states, actions = np.meshgrid(*model.encoders.labels, indexing="ij")
    assert (
        actual.mask.tolist()
        == ((states == SPECIAL_LABELS[0]) & (actions == SPECIAL_LABELS[0])).tolist()
    )
    # With 8 quantiles, the CVaR at 1/8 is the lowest of them.
    expected = model.reward(states.ravel(), actions.ravel()).quantile(1 / 16).reshape(states.shape)
    np.testing.assert_allclose(actual.compressed(), expected[~actual.mask], rtol=1e-5)


def test_plot_densities_has_unit_area_and_reward_mean(run):
    model, pair = distirl.load(run), SPECIAL_LABELS[:2]
    x, y = distirl.plot_densities(model, [pair]).axes[0].collections[0].get_paths()[0].vertices.T
    assert abs(np.trapezoid(y, x)) == pytest.approx(1, abs=0.01)
    assert np.trapezoid(x * y, x) / np.trapezoid(y, x) == pytest.approx(
        model.reward(*pair).mean, abs=0.02
    )


def test_plot_returns_reports_dominance_violation(labeled_model, monkeypatch):
    actual = np.linspace(-1, 1, 100)
    quantiles = {"demonstrator": actual, "learner": 3 * actual}
    monkeypatch.setitem(labeled_model.diagnostics, "returns", {"": quantiles})
    (panel,) = distirl.plot_returns(labeled_model).axes
    assert (
        panel.get_title()
        == f"Dominance violation {float(distirl.dominance_violation(actual, 3 * actual)):.2g}"
    )


def test_return_distributions_agree_when_learner_matches_choices(labeled_model):
    quantiles = labeled_model.diagnostics["returns"][""]
    assert 0 < np.abs(np.subtract(*quantiles.values())).mean() < 0.1


def test_report_queries_reward_at_one_batch_size(run, tmp_path, monkeypatch):
    compute_rewards, row_counts = queries.compute_rewards, set()

    def record_row_count(agents, observations, actions):
        row_counts.add(len(actions))
        return compute_rewards(agents, observations, actions)

    monkeypatch.setattr(queries, "compute_rewards", record_row_count)
    page = Path(distirl.report(run, tmp_path / "page.html")).read_text("utf-8")
    assert len(row_counts) == 1
    assert str(run.parent) not in page and str(tmp_path) not in page


def test_report_leads_with_final_return_of_each_group(run, tmp_path):
    copy = Path(shutil.copytree(run, tmp_path / "run"))
    metrics = pd.read_csv(copy / "metrics.csv")
    # The best return is at step 100, and must not be the headline.
    returns = np.where(metrics["step"] == 200, 1000 + 500 * metrics["seed"], 9000)
    metrics[f"eval_return/{SPECIAL_LABELS[1]}"] = returns
    metrics.to_csv(copy / "metrics.csv", index=False)
    page = Path(distirl.report(copy)).read_text("utf-8")
    assert "&lt;img src=x onerror=alert(1)&gt;</dt><dd><b>1,250</b>" in page.partition("<h2>")[0]
    assert "from 1,000 to 1,500" in page and "Return during training" in page


def test_report_shows_diagnostics_of_replanned_model_without_original_headlines(run, tmp_path):
    model = distirl.load(run)
    frontier = {"risk": ["a", "b"], "mean": [2, 1], "tail": [-1, 0], "tail_level": 0.1}
    dataclasses.replace(
        model,
        run_info=model.run_info | {"replanned": ["risk neutral"]},
        diagnostics=model.diagnostics | {"risk_frontier": frontier},
    ).save(tmp_path / "model")
    page = Path(distirl.report(tmp_path / "model")).read_text("utf-8")
    assert "<dt>Held-out" in (run / "report.html").read_text("utf-8")
    assert "<dt>Held-out" not in page and "Mean return and tail risk" in page


@pytest.mark.filterwarnings("ignore:Glyph")
def test_report_and_compare_commands_write_their_files(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    main(
        [
            "report",
            f"--run={run}",
            "--out=a.html",
            "--figures=pdf",
            f"--pair={SPECIAL_LABELS[4]},{SPECIAL_LABELS[0]}",
        ]
    )
    assert capsys.readouterr().out == "Report: a.html\n"
    assert {x.read_bytes()[:4] for x in Path("a_figures").iterdir()} == {b"%PDF"}
    assert Path("a_figures/densities.pdf").exists()
    for flag, message in {"--out=a.html": "already exists", "--pair=a,b": "STATE,ACTION"}.items():
        with pytest.raises(SystemExit):
            main(["report", f"--run={run}", flag])
        assert message in capsys.readouterr().err

    shutil.copytree(run, "=copy")
    main(["compare", f"--runs={run},=copy"])
    assert pd.read_csv("distirl-compare/compare.csv")["run"][1] == "'=copy"
    assert Path("distirl-compare/compare.png").exists()


@pytest.mark.parametrize(
    "stored", sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda x: x.name
)
def test_report_and_plot_densities_support_every_stored_model(stored, tmp_path):
    page = Path(distirl.report(stored, tmp_path / "page.html")).read_text("utf-8")
    assert "80 transitions" in page
    highest, lowest, *_ = distirl.plot_densities(distirl.load(stored)).axes
    assert highest.get_title().startswith("Highest") and lowest.get_title().startswith("Lowest")


def test_report_raises_instead_of_overwriting_figures(run, tmp_path):
    (tmp_path / "page_figures").mkdir()
    (tmp_path / "page_figures/rewards.png").write_text("mine")
    with pytest.raises(distirl.DistIRLError, match="not empty"):
        distirl.report(run, tmp_path / "page.html", figures="png")
    with pytest.raises(distirl.DistIRLError, match="should end in"):
        distirl.report(run, tmp_path / "page.pdf")
