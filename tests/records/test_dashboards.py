import struct
import sys
import time
from contextlib import closing
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
from tensorboard.util.tensor_util import make_ndarray

from megatron_alive import load_config
from megatron_alive.records.batch import Batch
from megatron_alive.records.folder import RunFolder, locked_run
from megatron_alive.records.recorder import Recorder, rewind
from megatron_alive.records.saved_config import write_config


def record(run, after, steps, *settings):
    folder = RunFolder(run)
    with locked_run(folder):
        write_config(folder, config := load_config("model.path=m", f"run.dir={run}", *settings), {})
        rewind(folder, after)
        with closing(Recorder(folder, config)) as recorder:
            for step in steps:
                recorder.record_step(step, {"accuracy": step + after / 10, "entropy": None}, Batch([]))
                recorder.record_evaluation({"step": step, "name": "gsm8k", "accuracy": 0.5})


def shown(run):
    """All that TensorBoard's own reader finds, with the time at which each was written."""
    events = [event for file in run.glob("tensorboard/*") for event in EventFileLoader(str(file)).Load()]
    return sorted((v.tag, e.step, float(make_ndarray(v.tensor)), e.wall_time) for e in events for v in e.summary.value)


def assert_shows(run, *accuracies):
    steps = list(enumerate(accuracies, start=1))
    expected = [("accuracy", n, pytest.approx(value)) for n, value in steps] + [
        ("eval/gsm8k", n, 0.5) for n, _ in steps
    ]
    assert [scalar[:3] for scalar in shown(run)] == expected


def test_tensorboard_shows_each_step_once_after_a_resume_which_writes_no_earlier_one_again(tmp_path):
    record(tmp_path, 0, [1, 2, 3])
    first = [scalar for scalar in shown(tmp_path) if scalar[1] == 1]
    record(tmp_path, 1, [2, 3])
    assert_shows(tmp_path, 1, 2.1, 3.1)
    record(tmp_path, 2, [3, 4])
    assert_shows(tmp_path, 1, 2.1, 3.2, 4.2)
    record(tmp_path, 1, [])
    assert shown(tmp_path) == first and len(list(tmp_path.glob("tensorboard/*"))) == 2
    record(tmp_path, 0, [1])
    assert_shows(tmp_path, 1)


DAMAGES = {
    "cut in an event": lambda content: content[:-9],
    "cut in a checksum": lambda content: content[:-1],
    "cut in a header": lambda content: content + b"abc",
    "zeros": lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
    "no event": lambda content: content + struct.pack("<Q4x", 4) + b"\xff" * 8,
    "empty": lambda _: b"",
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_resume_mends_the_tensorboard_that_a_crash_has_left(tmp_path, capsys, damage):
    record(tmp_path, 0, [1, 2])
    (file,) = tmp_path.glob("tensorboard/*")
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    record(tmp_path, 2, [3])
    assert_shows(tmp_path, 1, 2, 3.2)
    assert "The run goes on" not in capsys.readouterr().err


def test_tensorboard_catches_up_with_steps_that_were_run_without_it(tmp_path):
    record(tmp_path, 0, [1, 2])
    record(tmp_path, 1, [2, 3], "run.tensorboard=false")
    record(tmp_path, 3, [])
    assert_shows(tmp_path, 1, 2.1, 3.1)


@pytest.mark.parametrize("method", ["__init__", "add_scalar", "flush", "close"])
def test_a_run_outlives_tensorboard(tmp_path, monkeypatch, capsys, method):
    monkeypatch.setattr(f"tensorboard.summary.Writer.{method}", MagicMock(side_effect=OSError(5, "Input/output error")))
    record(tmp_path, 0, [1, 2])
    assert len(RunFolder(tmp_path).read_metrics()) == 2
    assert capsys.readouterr().err.count("The run goes on") == 1


@pytest.mark.parametrize("method", ["log", "finish"])
def test_weights_and_biases_failing_in_mid_run_costs_nothing_else(tmp_path, monkeypatch, capsys, method):
    wandb = MagicMock(**{f"init.return_value.{method}.side_effect": BrokenPipeError("abc123")})
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    record(tmp_path, 0, [1, 2], "run.wandb=alive")
    errors = capsys.readouterr().err
    assert errors.count("The run goes on") == 1 and "abc123" not in errors
    (file,) = tmp_path.glob("tensorboard/*")
    assert {event.step for event in EventFileLoader(str(file)).Load()} >= {1, 2}


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    """The real library. Offline, it writes down what it would send."""
    monkeypatch.setenv("WANDB_MODE", "offline")
    for variable in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    yield
    import wandb

    wandb.teardown()


def to_be_sent(run):
    """Its file is a LevelDB log: a header, then records that each follow a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(run.glob("logs/wandb/offline-run-*/*.wandb")):
        assert file.stat().st_size < 2**15  # one block, so no record is split
        with file.open("rb") as log:
            assert log.read(7).startswith(b":W&B")
            while header := log.read(7):
                _, length, _ = struct.unpack("<IHB", header)
                yield Record.FromString(log.read(length))


@pytest.mark.slow
def test_weights_and_biases_is_used_only_when_asked_and_resumes_its_run(tmp_path, offline_wandb):
    record(tmp_path / "unasked", 0, [1])
    assert not list(tmp_path.glob("unasked/logs/wandb*"))
    for after in (0, 1):
        record(tmp_path / "asked", after, [after + 1], "run.wandb=team/alive")
        time.sleep(1)  # Its folders are named by the second.
    records = list(to_be_sent(tmp_path / "asked"))
    first, second = (record.run for record in records if record.HasField("run"))
    assert (first.entity, first.project, first.run_id) == ("team", "alive", second.run_id)
    logged = [{item.key or item.nested_key[0]: item.value_json for item in record.history.item} for record in records]
    assert [(line["step"], float(line["accuracy"])) for line in logged if "accuracy" in line] == [("1", 1), ("2", 2.1)]
    assert not any(record.HasField(kind) for record in records for kind in ("output", "output_raw", "stats"))


@pytest.mark.slow
def test_a_run_outlives_weights_and_biases_and_does_not_repeat_its_error(tmp_path, offline_wandb, capsys):
    record(tmp_path, 0, [1], "run.wandb=abc123?")  # It refuses this name, and its error repeats it.
    errors = capsys.readouterr().err
    assert "The run goes on" in errors and "abc123" not in errors
