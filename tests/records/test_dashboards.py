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
                recorder.record_step(step, {"accuracy": step + after / 2, "entropy": None}, Batch([]))
                recorder.record_evaluation({"step": step, "name": "gsm8k", "accuracy": 0.5})


def test_tensorboard_shows_each_step_once_after_a_resume(tmp_path):
    record(tmp_path, 0, [1, 2, 3])
    record(tmp_path, 1, [2])
    (file,) = tmp_path.glob("tensorboard/*")
    events = EventFileLoader(str(file)).Load()
    shown = [
        (value.tag, event.step, float(make_ndarray(value.tensor))) for event in events for value in event.summary.value
    ]
    assert sorted(shown) == [("accuracy", 1, 1), ("accuracy", 2, 2.5), ("eval/gsm8k", 1, 0.5), ("eval/gsm8k", 2, 0.5)]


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
    assert [(line["step"], float(line["accuracy"])) for line in logged if "accuracy" in line] == [("1", 1), ("2", 2.5)]
    assert not any(record.HasField(kind) for record in records for kind in ("output", "output_raw", "stats"))


@pytest.mark.slow
def test_a_run_outlives_weights_and_biases_and_does_not_repeat_its_error(tmp_path, offline_wandb, capsys):
    record(tmp_path, 0, [1], "run.wandb=abc123?")  # It refuses this name, and its error repeats it.
    errors = capsys.readouterr().err
    assert "The run goes on" in errors and "abc123" not in errors
