"""`alive report`, and its page in a real browser that has no network."""

import base64
import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from megatron_alive import UserError
from megatron_alive.records.failures import Sizes, failures
from megatron_alive.report import page as report_page
from megatron_alive.report.charts import colour
from tests.support.command import read_lines
from tests.support.programs import install_programs

HOSTILE = '</script><img src=x onerror="window.harmed=1"><script>window.harmed=1</script><!-- $x^$ {{ 7*7 }}'
RELEASED = Path(__file__).parents[1] / "released/format_1/run"
DOCUMENT = f"😀 The cat sat on a cat. {HOSTILE}"


def write_run(folder, steps, **changes):
    (folder / "episodes").mkdir(parents=True)
    (folder / "config.yaml").write_text(
        json.dumps({"format_version": 1, "model": {"path": HOSTILE}, "run": {"steps": 50}})
    )
    keys = [
        "reward/constructor",
        "entropy",
        "loss/fcp",
        "accuracy",
        "experts/max_load",
        "seconds/step",
        "seconds/update",
    ]
    lines = [{"step": step, **dict.fromkeys(keys, 0.5), **changes} for step in range(1, steps + 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + '{"step": 9')
    score = {"name": "heldout", "accuracy": 0.25, "low": 0.2, "high": 0.3, "questions": 9}
    (folder / "evaluations.jsonl").write_text("".join(json.dumps(score | {"step": n}) + "\n" for n in (0, steps)))
    for step in range(1, steps + 1):
        solution = {"text": HOSTILE, "answer": "cat", "match": True, "critique": f"Step {step}.", "score": 0.75}
        task = {
            "text": HOSTILE,
            "invalid": None,
            "target": "cat",
            "hidden": [[6, 9], [19, 22]],
            "solutions": [solution],
        }
        invalid = {"text": "dog", "invalid": "absent", "target": None, "solutions": []}
        episode = {"document": DOCUMENT, "tasks": [invalid, task]}
        (folder / "episodes" / f"step_{step:06}.jsonl").write_text(json.dumps(episode) + "\n")
    return folder


def write_records(folder, metrics, evaluations=(), **settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.yaml").write_text(json.dumps({"format_version": 1, **settings}))
    for name, lines in (("metrics.jsonl", metrics), ("evaluations.jsonl", evaluations)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def cells(page, table):
    return page.eval_on_selector_all(f"{table} tr", "rows => rows.map(row => [...row.cells].map(c => c.textContent))")


@pytest.fixture
def plotted(alive, monkeypatch):
    """Runs `alive report`, and returns the axes of its charts by their titles."""
    figures = []
    save = Figure.savefig

    def remember(figure, *arguments, **options):
        figures.append(figure)
        save(figure, *arguments, **options)

    def run(folder):
        out = folder / "report.html"
        assert alive("report", folder, "--out", out)[0] == 0
        titles = [image.split('"')[0] for image in out.read_text().split('<img alt="')[1:]]
        return {title: figure.axes[0] for title, figure in zip(titles, figures, strict=True)}

    monkeypatch.setattr(Figure, "savefig", remember)
    return run


def lines_of(axes):
    return [(line.get_linestyle(), list(line.get_xdata()), list(line.get_ydata())) for line in axes.lines]


def task_with(*matches, **fields):
    solutions = [{"text": "It is a cat.", "answer": "cat", "match": match} for match in matches]
    return {"text": "cat", "invalid": None, "target": "cat", "solutions": solutions} | fields


@contextmanager
def opened(file):
    """Opens a page, and afterwards checks that it raised nothing, fetched nothing and ran no script of a user's."""
    from playwright.sync_api import sync_playwright

    install_programs({"chromium": "chromium"})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, complaints, fetched = browser.new_context(offline=True).new_page(), [], []
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(file.as_uri())
        yield page
        assert (page.evaluate("window.harmed"), complaints) == (None, [])
        assert [url for url in fetched if not url.startswith("data:")] == [page.url]


@pytest.mark.slow
def test_two_runs_in_a_browser(alive, tmp_path):
    first = write_run(tmp_path / "a" / "<b>$x^$", 40)
    second = write_run(tmp_path / "b" / "<b>$x^$", 3, **{"rate/duplicate": 0.9})
    unsolved = {"document": "A cat.", "tasks": [task_with(False)]}
    (first / "episodes/step_000001.jsonl").write_text(json.dumps(unsolved))
    status, _, errors = alive("report", first, second)
    assert status == 0 and "collapsing" in errors

    with opened(first / "report.html") as page:
        drawn = page.eval_on_selector_all("img", "all => all.filter(i => i.naturalWidth).map(i => i.alt)")
        assert drawn == [
            "Constructor reward", "Entropy", "FCP loss", "Held-out masks", "Training accuracy", "Repeated tasks",
            "Expert load", "Seconds a step", "Where the time goes",
        ]  # fmt: skip
        assert page.locator(".warning b").all_text_contents() == ["b/<b>$x^$:"]
        assert "40 of 50" in page.text_content("#runs") and HOSTILE in page.text_content("#runs")
        assert page.text_content("#document") == DOCUMENT
        assert page.locator("#document mark").all_text_contents() == ["cat", "cat"]
        assert page.locator("#solutions td").all_text_contents()[:4] == [HOSTILE, "✓ cat", "Step 40.", "0.75"]
        page.select_option("#run", index=1)
        page.select_option("#step", "2")
        assert "Step 2." in page.text_content("#solutions")
        page.click("text=invalid: absent")
        assert page.locator("#document mark").count() == 0 and page.text_content("#construction") == "dog"

        page.select_option("#filter", "invalid")
        page.select_option("#run", index=0)
        assert page.locator("#tasks button").all_text_contents() == ["invalid: absent"]
        page.select_option("#filter", "unsolved")
        assert page.inner_text("#none") == "These documents have no unsolved tasks. Steps that have some: 1."
        assert not page.is_visible("#document")
        page.select_option("#step", "1")
        assert page.inner_text("#tasks") == "0/1 cat" and not page.is_visible("#none")
        assert "differ in nothing but the folder" in page.text_content("body")


@pytest.mark.slow
def test_a_branch_beside_its_parent_in_a_browser(alive, tmp_path):
    common = {"reward/solver": 0.5, "rate/usable": 0.25, "lr": 1e-6, "seconds/step": 10, "tokens/generated": 100}
    old = [{"step": step, **common, "loss/fcp": 0.0, "trained/fcp": 0} for step in range(1, 5)]
    added = [f"reward/solver/{HOSTILE}", "reward/constructor/novelty", "kl/solver"]
    added += ["length/constructor", "length/solver", "length/reviewer"]
    own = [{"step": step, **common, **dict.fromkeys(added, 0.1), "seconds/step": 1} for step in (4, 5)]
    prompt = "Think it over. " * 20
    parent = write_records(tmp_path / "parent", old, prompts={"solver": {"template": prompt}}, run={"dir": "parent"})
    branch = write_records(
        tmp_path / "branch",
        old[:3] + own,
        written_by={"parent": {"run": str(parent), "step": 3}, "fingerprints": {"corpus": "abc"}},
        prompts={"solver": {"template": prompt + HOSTILE}},
        objective={"solver_kl": 0.01, "fcp_weight": 0.5},  # The weight is the default, which the parent leaves out.
        rollout={"arguments": ["--hf-token", "hf_private"]},
        run={"dir": "branch"},
    )
    assert alive("report", parent, branch)[0] == 0
    assert "hf_private" not in (parent / "report.html").read_text()

    with opened(parent / "report.html") as page:
        assert page.eval_on_selector_all("img", "all => all.filter(i => i.naturalWidth).map(i => i.alt)") == [
            "Solver reward", "Usable tasks", f"Solver reward: {HOSTILE}", "Constructor reward: novelty",
            "Constructor output length", "Solver output length", "Reviewer output length", "Learning rate",
            "Solver KL", "Seconds a step", "Where the time goes",
        ]  # fmt: skip
        assert [(row[0], row[1], row[4], row[5]) for row in cells(page, "#runs")] == [
            ("run", "branched from", "generated tokens", "time in steps"),
            ("parent", "", "400", "00:40"),
            ("branch", "parent at step 3", "200", "00:02"),
        ]
        end = "… over." + " Think it over." * 5 + " "
        assert cells(page, "#settings") == [
            ["setting", "parent", "branch"],
            ["prompts.solver.template", end, end + HOSTILE],
            ["objective.solver_kl", "0.0", "0.01"],
            ["rollout.arguments", "[]", "not shown, since it may hold a key"],
            ["the corpus's fingerprint", "null", "abc"],
        ]

        def absence(title):
            return page.locator("figure", has_text=title).locator(".absent").inner_text()

        assert absence("FCP loss") == "No curve: this term was not trained."
        assert absence("Constructor KL").startswith("No curve: objective.constructor_kl is 0")
        assert absence("Solver KL").startswith("No curve for parent: objective.solver_kl is 0")
        assert absence("Solver output length") == "No curve for parent: the run is older than this metric."
        drawing = base64.b64decode(page.get_attribute("img[alt='Solver reward']", "src").split(",")[1]).decode()
        dashed = [line for line in drawing.splitlines() if "stroke-dasharray" in line]
        assert [colour(1) in line for line in dashed] == [True, True]  # the parent's part, and the mark


def test_a_branch_is_dashed_where_it_is_its_parent_and_counts_its_own_time(plotted, tmp_path):
    inherited = [{"step": n, "loss/fcp": n, "trained/fcp": 1, "seconds/update": 9, "seconds/step": 9} for n in (1, 2)]
    own = [{"step": n, "loss/fcp": 0, "trained/fcp": 0, "seconds/update": 1, "seconds/step": 1} for n in (3, 4)]
    score = {"name": "heldout", "low": 0, "high": 1, "questions": 9}
    scores = [score | {"step": n, "accuracy": n / 8, "seconds": 6} for n in (0, 2, 4)]
    written_by = {"parent": {"run": "/gone/parent", "step": 2}}
    axes = plotted(write_records(tmp_path, inherited + own, scores, written_by=written_by))

    mark = (":", [2, 2], [0, 1])
    assert lines_of(axes["Seconds a step"]) == [mark, ("--", [1, 2], [9, 9]), ("-", [2, 3, 4], [9, 1, 1])]
    assert lines_of(axes["Held-out masks"]) == [mark, ("--", [0, 2], [0, 0.25]), ("-", [2, 4], [0.25, 0.5])]
    assert lines_of(axes["FCP loss"]) == [mark, ("--", [1, 2], [1, 2]), ("-", [], [])]
    assert [bar.get_width() for bar in axes["Where the time goes"].patches] == [0, 1, 0, 3]
    page = (tmp_path / "report.html").read_text()
    assert "/gone/parent at step 2" in page and "after its branch: this term was not trained" in page


@pytest.mark.slow
def test_a_released_runs_warm_up_is_not_drawn_as_a_loss_of_0(plotted, tmp_path):
    warm_up, second = read_lines(RELEASED / "metrics.jsonl")
    assert warm_up["loss/fcp"] == 0
    axes = plotted(shutil.copytree(RELEASED, tmp_path / "run"))
    assert lines_of(axes["FCP loss"]) == [("-", [2], [second["loss/fcp"]])]
    assert lines_of(axes["Solver reward"]) == [("-", [1, 2], [warm_up["reward/solver"], second["reward/solver"]])]


def test_the_learning_rate_is_not_smoothed_and_parts_are_capped(plotted, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_alive.report.sections.MOST_PARTS", 1)
    rates = [min(step, 5) * 1e-6 for step in range(40)]
    lines = [{"step": step, "lr": rate, f"reward/solver/{step}": 1} for step, rate in enumerate(rates)]
    axes = plotted(write_records(tmp_path, lines))
    assert list(axes) == ["Solver reward: 0", "Learning rate"]
    assert lines_of(axes["Learning rate"]) == [("-", list(range(40)), rates)]
    assert "The first 1 of 40 parts are drawn" in (tmp_path / "report.html").read_text()


def test_a_diverged_run_is_said_to_be(plotted, tmp_path):
    lines = [{"step": 1, "grad_norm": 2.0, "skipped_updates": 0}, {"step": 2, "grad_norm": None, "skipped_updates": 2}]
    axes = plotted(write_records(tmp_path, lines))
    assert lines_of(axes["Skipped updates"]) == [("-", [1, 2], [0, 2])]
    assert "may have diverged" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("extreme", [1e308, float("inf"), 10**400], ids=["1e308", "infinite", "integer"])
def test_values_that_no_axis_holds_are_named_and_the_rest_is_drawn(plotted, tmp_path, extreme):
    values = [0.5, extreme, extreme, -extreme, float("nan"), -3e38]
    lines = [{"step": n, "entropy": value, "tokens/generated": value} for n, value in enumerate(values, start=1)]
    assert lines_of(plotted(write_records(tmp_path, lines))["Entropy"]) == [("-", [1, 6], [0.5, -3e38])]
    page = (tmp_path / "report.html").read_text()
    assert "4 value(s) are out of range, the first at step 2" in page and "such as entropy" in page


def test_an_axis_of_rates_ends_at_100_percent(plotted, tmp_path):
    lines = [{"step": n, "accuracy": 1.0, "rate/usable": n / 2} for n in range(3)]
    scores = [{"step": 0, "name": "sums", "accuracy": 0.9, "low": 0.6, "high": 1.0, "questions": 9}]
    assert [axes.get_ylim()[1] for axes in plotted(write_records(tmp_path, lines, scores)).values()] == [1, 1, 1]


def test_secrets_that_an_earlier_release_stored_are_not_in_the_page(alive, tmp_path):
    address = "https://me:hunter2@example.com"
    teacher = {"url": address, "options": {"route": {"api_token": "hunter2"}}}
    runs = (
        write_records(tmp_path / "a", [], teacher=teacher, model={"path": address}),
        write_records(tmp_path / "b", []),
    )
    assert alive("report", *runs)[0] == 0
    page = (runs[0] / "report.html").read_text()
    assert "teacher.options" in page and "hunter2" not in page


def test_a_branch_without_a_step_of_its_own_and_a_parent_without_a_step(alive, tmp_path):
    lines = [{"step": 1, "seconds/step": 5}]
    write_records(tmp_path, lines, written_by={"parent": {"run": "/parent", "step": 1}})
    assert alive("report", tmp_path)[0] == 0
    assert "Where the time goes" not in (tmp_path / "report.html").read_text()
    write_records(tmp_path, lines, written_by={"parent": {"run": "/parent", "step": "last"}})
    status, _, errors = alive("report", tmp_path)
    assert status == 2 and "written_by.parent needs" in errors and "'last'" in errors


@pytest.mark.slow
def test_one_steps_page_filters_its_tasks_by_their_matches(tmp_path):
    usable = task_with(True, False, reward=-1.0, parts={HOSTILE: -1.0})
    usable["solutions"][0] |= {"reward": 0.75, "parts": {"paper": 1, "length": -0.25}, "score": float("nan")}
    invalid = task_with(text="I pick nothing.", invalid="no_span", target=None)
    episodes = [
        {"document": "One cat.", "tasks": [task_with(True, True, reward=1.0), task_with(False, False), usable]},
        {"document": "Two cats.", "tasks": [invalid, task_with(False, False, False)]},
    ]
    metrics = {"rate/invalid": 0.7, "review_score": None, f"reward/solver/{HOSTILE}": -0.25, "length/solver": 1200.4}
    warnings = list(failures([metrics], Sizes(8, 16, 2048)).values())
    report_page.write_episodes_page(tmp_path / "play.html", HOSTILE, episodes, metrics | {"tokens/prompt": 9}, warnings)

    with opened(tmp_path / "play.html") as page:

        def texts(selector):
            return page.locator(selector).all_text_contents()

        assert texts("#rates dt") == [f"reward/solver/{HOSTILE}", "length/solver", "rate/invalid"]
        assert texts("#rates dd") == ["-0.25", "1,200 tokens", "70.0%"]
        assert "70% of the tasks are invalid" in page.text_content(".warning")
        assert not page.is_visible("#run") and not page.is_visible("#step")
        assert texts("#filter option") == ["all (5)", "invalid (1)", "unsolved (2)", "usable (1)"]
        assert texts("#tasks button") == ["2/2 cat", "0/2 cat", "1/2 cat"]
        assert texts("#parts .part") == [f"{HOSTILE} -1.00"]
        assert texts("#solutions .part") == ["length -0.25", "paper 1.00"]

        page.select_option("#filter", "usable")
        assert (texts("#episode option"), texts("#tasks button")) == (["1: One cat."], ["1/2 cat"])
        page.select_option("#filter", "unsolved")
        assert (texts("#tasks button"), texts(".part")) == (["0/2 cat"], [])
        page.select_option("#episode", index=1)
        assert texts("#tasks button") == ["0/3 cat"]
        page.select_option("#filter", "invalid")
        assert (texts("#episode option"), texts("#tasks button")) == (["2: Two cats."], ["invalid: no_span"])
        assert page.is_visible("text=I pick nothing.")


def test_one_steps_page_says_what_it_has_no_room_for_and_replaces_only_pages(tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "EPISODE_BYTES", 2500)
    out = tmp_path / "play.html"
    episode = {"document": "d", "tasks": [task_with(text="x" * 1000)] * 2}
    for episodes, said in (([episode] * 3, "room for 2 of the 6 tasks"), ([], "no episode to show")):
        report_page.write_episodes_page(out, "play", episodes, {}, [])
        assert said in out.read_text()
    with pytest.raises(UserError, match="is not replaced"):
        report_page.write_episodes_page(out.rename(tmp_path / "notes.txt"), "play", [episode], {}, [])


def test_a_run_before_its_first_step_and_folders_that_are_no_run(alive, tmp_path):
    assert "is no run's folder" in alive("report", tmp_path)[2]
    (tmp_path / "config.yaml").write_text("format_version: 1")
    assert alive("report", tmp_path)[0] == 0
    assert "nothing to draw yet" in (tmp_path / "report.html").read_text()
    assert "is not replaced" in alive("report", tmp_path, "--out", tmp_path / "config.yaml")[2]
    (tmp_path / "index.html").write_text("<!doctype html><title>My site</title>")
    assert "is not replaced" in alive("report", tmp_path, "--out", tmp_path / "index.html")[2]


@pytest.mark.parametrize(("runs", "steps", "tasks"), [(1, [1, 14, 30], 8), (2, [30], 8), (6, [30], 4)])
def test_large_episodes_stay_within_the_pages_size(alive, tmp_path, monkeypatch, runs, steps, tasks):
    """An episode takes 29 KB in the page, and 7 KB in its file."""
    monkeypatch.setattr(report_page, "EPISODE_BYTES", 100_000)
    episode = {"document": "d", "tasks": [{"text": "<é" * 300, "solutions": []}] * 8}
    folders = [write_run(tmp_path / str(number), 30) for number in range(runs)]
    for file in tmp_path.glob("*/episodes/*"):
        file.write_text(json.dumps(episode, ensure_ascii=False) + "\n")
    monkeypatch.setattr(report_page, "draw_sections", lambda _runs: {})
    assert alive("report", *folders)[0] == 0
    data = (folders[0] / "report.html").read_text().split('type="application/json">')[1].split("</script>")[0]
    assert len(data) <= 100_000
    shown = json.loads(data)
    assert [list(map(int, run["steps"])) for run in shown] == [steps] * runs
    assert len(shown[0]["steps"]["30"][0]["tasks"]) == tasks
