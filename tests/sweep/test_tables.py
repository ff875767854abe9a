"""The paper's tables: their files, their prices, and a sweep of rows with forked ranks and servers."""

import json
import re
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from megatron_alive.cli import main
from megatron_alive.config.keys import flatten
from megatron_alive.config.variants import resolve
from megatron_alive.config.yaml_files import read_yaml
from megatron_alive.launch.cluster import Cluster
from megatron_alive.launch.jobs import Job
from megatron_alive.launch.submission import Submission
from megatron_alive.records.folder import RunFolder, locked
from megatron_alive.sweep import starting
from megatron_alive.sweep.description import Sweep
from megatron_alive.sweep.file import read_sweep
from megatron_alive.sweep.grid import Choice, Grid
from megatron_alive.sweep.work import in_order, trainings
from tests.support import ranks, tables
from tests.support.endpoint import chat_api

# Each row's constructor, reviewer, loss terms, steps of warm-up and steps in all, from the paper's text.
ALIVE = "policy", "policy", "constructor fcp solver", 256, 2048
EXTERNAL = "policy", "teacher", "constructor fcp solver", 256, 2048
GRPO = "questions", "none", "solver", 0, 2048
SFT = "questions", "none", "sft", 0, 2048
FCP = "questions", "teacher", "fcp", 0, 2048
ROWS = {
    "table1": {
        "random-masking": ("random", "none", "solver", 0, 2048),
        "r-zero": ("decoupled", "none", "constructor solver", 0, 60),
        "pretrainzero": ("policy", "none", "constructor solver", 0, 2000),
        "alive-self": ALIVE,
        "alive-external": EXTERNAL,
    },
    "table2": {
        "grpo": GRPO, "rft": SFT, "rft-grpo": GRPO, "fcp": FCP, "fcp-bootstrap": FCP,
        "sdpo-judge": ("questions", "teacher", "sdpo", 0, 2048), "alive-self": ALIVE, "alive-external": EXTERNAL,
    },
    "table3": {"sft": SFT, "grpo": GRPO, "fcp": FCP, "alive-self": ALIVE, "alive-external": EXTERNAL},
    "table5": {
        "only-constructor": ("policy", "none", "constructor", 0, 2048),
        "only-solver": ("policy", "policy", "fcp solver", 0, 2048),
        "only-reviewer": ("policy", "teacher", "distill", 256, 2048),
        "no-constructor": ("questions", "policy", "fcp solver", 256, 2048),
        "no-reviewer": ("policy", "none", "constructor solver", 0, 2048),
        "alive-self": ALIVE,
    },
    "table6": {
        "frozen-constructor": ("frozen", "policy", "fcp solver", 256, 2048),
        "decoupled-constructor": ("decoupled", "policy", "constructor fcp solver", 256, 2048),
        "external-constructor": ("external", "policy", "fcp solver", 256, 2048),
        "alive-self": ALIVE,
    },
    "table8": {"alive-self": ALIVE, "dapo": ALIVE},
}  # fmt: skip
SHARING = {
    "table1": {"alive-self", "alive-external"}, "table2": {"alive-self", "alive-external"},
    "table3": {"alive-self", "alive-external"}, "table5": {"only-reviewer", "alive-self"}, "table6": set(),
    "table8": {"alive-self", "dapo"},
}  # fmt: skip


def jobs_of(name, *words, **choice):
    grid = Grid(*read_sweep(name), words)
    chosen, every = grid.points(Choice(**choice))
    runs = trainings(grid, every)
    return {work.name: work for work in in_order(grid, [runs[point.name] for point in chosen])}


def runs_by_row(jobs):
    return {work.point.row: work for name, work in jobs.items() if name == work.point.name}


@pytest.mark.parametrize("name", ROWS)
def test_each_row_trains_as_the_paper_says(name, tmp_path):
    jobs = jobs_of(name, f"run.dir={tmp_path}")
    for work in (work for work in jobs.values() if work.name == work.point.name):
        config, phases, row = work.final, resolve(work.final).phases, work.point.row
        roles = config.selfplay.constructor, config.selfplay.reviewer, " ".join(sorted(phases.terms))
        assert (*roles, phases.warmup_steps, config.run.steps) == ROWS[name][row], work.name
        assert not work.problems and (config.selfplay.reviews, config.selfplay.replace_repeats) == ("all", False)
        assert bool(config.run.branch_from) == (row in SHARING[name])
        assert config.objective.algorithm == ("gspo" if "30b" in work.name else "grpo")
        assert set(jobs[f"score_{work.name}"].config.eval.benchmarks) <= set(config.eval.scored_later)
    assert list(runs_by_row(jobs)) == list(ROWS[name])


@pytest.mark.parametrize("name", ROWS)
def test_every_row_has_a_figure_for_every_column(name):
    sweep, _ = read_sweep(name)
    for table in sweep.tables.values():
        assert list(table.paper) == list(sweep.backbones)
        for figures in table.paper.values():
            assert [row for row in figures if row != "base"] == [r for r in table.rows or sweep.rows if r != "default"]
            assert all(0 <= figure <= 100 for row in figures.values() for figure in row)


@pytest.mark.parametrize("name", ROWS)
def test_the_figures_are_the_papers(name, shared_data):
    sweep, _ = read_sweep(name)
    paper = (shared_data.parent / "paper.txt").read_text()
    for title, table in sweep.tables.items():
        lines = [line.replace("%", "").split("\t") for line in paper.partition(f"\n{title}: ")[2].splitlines()]
        for backbone, rows in table.paper.items():
            for row, figures in rows.items():  # Each is the next line with its label.
                label = sweep.backbones[backbone].label if row == "base" else sweep.rows[row].label
                lines = lines[[cells[0].removeprefix("+ ") for cells in lines].index(label) :]
                assert tuple(map(float, lines[0][-len(figures) :])) == figures, (title, backbone, row)


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_, **__):
        raise AssertionError("A dry run needs no network.")

    monkeypatch.setattr("socket.socket.connect", refuse)
    monkeypatch.setattr("socket.getaddrinfo", refuse)


def gpus_of_runs(output):
    return [int(gpus) for gpus in re.findall(r"^\W*\S+_seed-0 +\|? *(\d+) ", output, re.M)]


def lowest_hours(output):
    """Returns the lower end of each job's GPU-hours, and of their sum."""
    found = re.findall(r"^\W*(\w\S+) +\| \d+ +\|[^|]+\| ([\d,.]+) to ", output, re.M)
    total = re.search(r"In all: ([\d,.]+) to", output)[1]
    return {name: float(hours.replace(",", "")) for name, hours in found}, float(total.replace(",", ""))


@pytest.mark.parametrize("name", ROWS)
def test_a_table_is_priced_on_a_bare_machine(alive, offline, name, tmp_path):
    status, output, errors = alive("sweep", name, "--dry-run")
    assert status == 0, errors
    hours, total = lowest_hours(output)
    assert list(hours) == list(jobs_of(name)) and sum(hours.values()) == pytest.approx(total, rel=0.05)
    assert "needs teacher.url" in errors and "Not checked in a dry run" in output and "no effect" not in errors
    assert re.search(r"that takes [\d,]+ to [\d,]+ hours", output) and not list(tmp_path.iterdir())


def test_the_guides_first_command_prices_table_1_on_16_gpus(alive, offline):
    Path("cluster.yaml").write_text("account: a\n")
    Path("mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", tables.GUIDE.read_text(), re.S)[1])
    first, _, last = tables.guide_commands()
    status, output, errors = alive(*first)
    assert status == 0 and "cannot start" not in errors and first == [*last, "--dry-run"], errors
    assert len(gpus_of_runs(output)) == 33 and max(gpus_of_runs(output)) == 16


def test_all_that_is_missing_is_said_at_once_and_nothing_starts(alive, offline):
    status, _, errors = alive("sweep", "table5")
    assert status == 2 and "needs teacher.url" in errors and "as no-constructor:data.path=FILE" in errors
    texts = tables.write_lines(Path("texts.jsonl"), [{"text": "a b c d e"}])
    assert "as no-constructor:data.path=FILE" in alive("sweep", "table5", f"data.path={texts}")[2]
    status, _, errors = alive("sweep", "table6", "eval.data={gsm8k: absent.jsonl}")
    assert status == 2 and all(cause in errors for cause in ("teacher.url", "constructor.url", "absent.jsonl"))
    assert not list(Path().glob("runs/*/recipes"))


def test_a_row_that_only_distills_may_be_all_warmup(alive, offline):
    assert alive("sweep", "table5", "--rows", "only-reviewer", "run.steps=200", "--dry-run")[0] == 0


def test_the_command_lines_folder_wins_over_a_recipes(alive, tmp_path):
    Path("mine.yaml").write_text("run: {dir: elsewhere}")
    assert "mine.yaml sets run.dir" in alive("sweep", "table8", "mine.yaml", "--dry-run")[2]
    jobs = jobs_of("table8", "mine.yaml", "run.dir=here")
    assert all(work.folder.is_relative_to(tmp_path / "here") for work in jobs.values())


def test_a_choice_of_rows_brings_what_they_need(tmp_path):
    jobs = jobs_of("table2", f"run.dir={tmp_path}", rows="fcp-bootstrap,default", seeds="3")
    runs = [f"qwen2.5-7b_{row}_seed-3" for row in ("fcp", "fcp-bootstrap", "default")]
    assert list(jobs) == ["score_qwen2.5-7b_base", *(f"{kind}{run}" for run in runs for kind in ("", "score_"))]
    assert jobs[runs[1]].final.model.path == str(tmp_path / runs[0] / "hf")
    assert jobs[runs[2]].final.selfplay.reviews == "trusted"
    assert jobs[f"score_{runs[0]}"].final.eval.feedback and not jobs["score_qwen2.5-7b_base"].final.eval.feedback
    jobs = jobs_of("table1", rows="all,default", backbones="qwen3-8b", seeds="0,1")
    assert len(jobs) == 1 + 2 * (1 + 2 * 6)
    scored = {name: work.config.eval.benchmarks for name, work in jobs_of("table3").items()}
    assert [len(scored[f"score_qwen3-30b-a3b_{row}"]) for row in ("base", "sft_seed-0", "alive-self_seed-0")] == [
        3,
        1,
        3,
    ]


def test_the_command_line_reaches_one_row_or_all_and_spares_a_rivals_lengths():
    words = "data.path=all.jsonl", "rft:data.preset=numinamath", "teacher.warmup_steps=8", "qwen2.5-7b:model.path=m"
    runs = {row: work.config for row, work in runs_by_row(jobs_of("table2", *words)).items()}
    corpora = {row: (config.data.path, config.data.preset, config.data.sources) for row, config in runs.items()}
    assert (corpora["grpo"], corpora["rft"]) == (("all.jsonl", None, ()), ("", "numinamath", ()))
    assert (runs["fcp"].teacher.warmup_steps, runs["alive-self"].teacher.warmup_steps) == (0, 8)
    assert {config.model.path for config in runs.values()} == {"m"}
    for words, steps in ((["run.steps=500"], [500, 60, 500]), (["r-zero:run.steps=80"], [2048, 80, 2000])):
        runs = runs_by_row(jobs_of("table1", *words, backbones="qwen3-4b"))
        assert [work.config.run.steps for work in runs.values()][:3] == steps


@pytest.mark.parametrize(
    "word", ["dapo:optimizer.lr=1e-5", "optimizer.schedule=cosine", "teacher.warmup_trains=all", "run.steps=256"]
)
def test_warmups_that_could_differ_are_not_shared(word):
    assert not any(name.startswith("warm-up") for name in jobs_of("table8", word))


def test_second_attempts_begin_after_a_shared_warmup():
    jobs = jobs_of("table8", "dapo:selfplay.second_attempts=2", "dapo:objective.retry_weight=2")
    assert sum(name.startswith("warm-up") for name in jobs) == 1 and list(jobs) == list(jobs_of("table8"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rows", "dpo"], "--rows names 'dpo', but table8.yaml has alive-self, dapo, default, all"),
        (["--backbones", "x"], "--backbones names 'x'"),
        (["--seeds", "0-2"], "whole numbers with commas"),
        (["--gpus", "0"], "--gpus is at least 1"),
        (["dpo:optimizer.lr=1"], "names 'dpo'"),
        (["dapo:run.dir=x"], "run.dir=x sets run.dir"),
        (["run.seed=1"], "Give --seeds"),
        (["qwen3-4b"], "is no file"),
        (["run.steps=200"], "Set teacher.warmup_steps, which is 256, below run.steps"),
    ],
)
def test_a_wrong_choice_is_refused(alive, arguments, cause):
    status, _, errors = alive("sweep", "table8", "--dry-run", *arguments)
    assert status == 2 and cause in errors


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rows": {"a": {"starts_from": "b"}, "b": {}}}, "no row above it"),
        ({"rows": {"base": {}}}, "cannot be called base"),
        ({"tables": {"T": {"benchmarks": ["gsm8k"], "rows": ["x"]}}}, "not among `rows`"),
        ({"tables": {"T": {"benchmarks": ["gsm8k"], "paper": {"m": {"base": [1, 2]}}}}}, "1 column(s), but 2"),
        ({"tables": {"T": {"benchmarks": ["gsm8k"], "paper": {"n": {"base": [1]}}}}}, "no row of a backbone"),
    ],
)
def test_a_wrong_file_is_refused(alive, changes, cause):
    Path("sweep.yaml").write_text(json.dumps({"dir": "d", "steps": 1, "backbones": {"m": {}}} | changes))
    status, _, errors = alive("sweep", "sweep.yaml")
    assert status == 2 and cause in errors


def test_table_3_trains_only_after_a_node_has_scored_code_and_a_lost_parents_children_are_replaced(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    options, live = {}, set()

    def submit(submission):
        number = str(len(options) + 1)
        options[number] = submission.cluster.sbatch
        Job(number, "", submission.config.run.dir, "slurm", {}).remember()
        live.add(number)

    monkeypatch.setattr(starting, "submit", submit)
    monkeypatch.setattr(starting, "_checked", lambda work, cluster: Submission(work.kind, work.final, cluster))
    monkeypatch.setattr(Job, "state", lambda job: "PENDING" if job.id in live else "")
    monkeypatch.setattr(Job, "cancel", lambda job: live.remove(job.id))
    works = list(jobs_of("table3", f"run.dir={tmp_path}", rows="sft,grpo").values())
    starting.submit_in_lanes(works, tmp_path, Cluster(account="a"), jobs=2)
    assert [own.get("dependency") for own in options.values()] == [
        None, "afterok:1", "afterok:2:1", "afterok:1", "afterok:4:1", "afterany:1:2:3:4:5",
    ]  # fmt: skip
    live.remove("4")
    starting.submit_in_lanes(works, tmp_path, Cluster(account="a"), jobs=2)
    assert live == set("123789") and options["8"]["dependency"] == "afterany:2:3,afterok:7:1"


@pytest.fixture
def table2(alive, tiny, tmp_path, monkeypatch):
    """Runs the shipped file with each job in this process. `fails` are the jobs that end at once, with an error."""
    ranks.fork_the_drivers_ranks(monkeypatch)

    def run(*arguments, status=0, fails=()):
        run.started = []

        def popen(words, **_):
            run.started.append(name := next(Path(word).stem for word in words if word.endswith(".yaml")))
            ended = 1 if name in fails else main(words[4:])
            return SimpleNamespace(returncode=ended, poll=lambda: ended)

        monkeypatch.setattr("megatron_alive.sweep.starting.subprocess", SimpleNamespace(Popen=popen))
        found, output, errors = alive("sweep", "table2", "mine.yaml", "run.dir=table", *arguments)
        assert found == status, output + errors
        run.started = [name.replace("qwen2.5-7b_", "").removesuffix("_seed-0") for name in run.started]
        return output + errors

    with chat_api(tables.review) as run.teacher:
        tables.write_recipe(tmp_path / "mine.yaml", tiny("qwen3", babbles=True), run.teacher.url)
        yield run


def test_nothing_starts_after_a_parent_that_failed(table2, alive):
    fails = ["score_qwen2.5-7b_base", "qwen2.5-7b_rft_seed-0", "warm-up_qwen2.5-7b_alive-self_seed-0"]
    output = table2("--rows", "rft-grpo,alive-external", status=1, fails=fails)
    assert table2.started == ["score_base", "rft", "warm-up_alive-self"]
    assert "rft-grpo_seed-0 (not started)" in output
    for words in (["--gather"], ["mine.yaml", "--gather", "--rows", "grpo"]):
        output = alive("sweep", "table2", "run.dir=table", *words)[1]
        assert "RFT + GRPO" in output and "in place of" in output and re.search(r"depart from .* run\.steps", output)


def test_a_job_that_outlived_its_sweep_is_awaited(table2, monkeypatch):
    waits, holds = threading.Event(), threading.Event()

    def go_on():
        with locked(Path("table/qwen2.5-7b_rft_seed-0")):
            holds.set()
            waits.wait(60)

    monkeypatch.setattr("megatron_alive.sweep.starting.say", lambda line: "Waiting for it" in line and waits.set())
    orphan = threading.Thread(target=go_on)
    orphan.start()
    holds.wait()
    fails = ["score_qwen2.5-7b_base", "qwen2.5-7b_rft_seed-0"]
    table2("--rows", "rft", status=1, fails=fails)
    orphan.join()
    assert waits.is_set()


def test_a_sweep_remembers_its_gpus(alive, tmp_path):
    Sweep(tmp_path, (), gpus=8).write()
    arguments = "sweep", "table8", f"run.dir={tmp_path}", "--rows", "dapo", "--dry-run"
    assert max(gpus_of_runs(alive(*arguments)[1])) == 8
    (tmp_path / "sweep.json").write_text("[]")
    assert "is not as a sweep wrote it" in alive(*arguments)[2]


def test_jobs_on_one_machine_cannot_each_have_all_its_gpus(table2, monkeypatch):
    monkeypatch.setattr("megatron_alive.sweep.runner.visible_gpus", lambda: list("0123"))
    assert "each of 2 job(s) at once gets 2" in table2("--rows", "rft", "--gpus", 4, "--jobs", 2, status=2)


def test_a_missing_sandbox_is_said_with_the_missing_teacher(alive, offline, monkeypatch):
    def sandbox_problems(config, is_evaluation):
        return ["No sandbox."] if is_evaluation else []

    monkeypatch.setattr("megatron_alive.sweep.checks.sandbox_problems", sandbox_problems)
    status, _, errors = alive("sweep", "table3")
    assert status == 2 and "base: No sandbox." in errors and "needs teacher.url" in errors


@pytest.mark.slow
def test_a_shared_warmup_gives_what_a_runs_own_gives_and_scores_follow_their_weights(table2, alive, forked_servers):
    # Importance weights would bring in the servers' rounding, which depends on how requests are batched.
    rows = "--rows", "alive-external", "eval.heldout_documents=0", "objective.importance_weights=false"
    output = table2(*rows)
    assert table2.started == ["score_base", "warm-up_alive-self", "alive-external", "score_alive-external"]
    assert "ALIVE-External" in output and "44.95" in output and "in place of Qwen2.5-7B-Base" in output
    run = RunFolder("table/qwen2.5-7b_alive-external_seed-0")
    assert flatten(read_yaml(run.config))["written_by.parent.step"] == 1
    status, _, errors = alive("train", f"table/recipes/{run.path.name}.yaml", "run.branch_from=", "run.dir=alone")
    assert status == 0 and alive("convert", "verify", run.export, "alone/hf")[0] == 0, errors

    table2(*rows)
    assert table2.started == []
    assert "optimizer.lr was" in table2(*rows, "optimizer.lr=0.1", status=2)
    table2(*rows, "run.steps=3", status=1, fails=[run.path.name])
    assert table2.started == ["alive-external"] and not Path("table/evaluations", run.path.name).exists()
    assert len(list(Path("table/evaluations").glob("*.old-*/results.json"))) == 1
