"""What each process of a run imports before it gets to work. Each is a new Python, since imports cannot be undone."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
from transformers import AutoTokenizer

from megatron_alive import load_config
from megatron_alive.config.variants import resolve
from megatron_alive.process.placement import decide_sharing
from megatron_alive.rollout.command import server_spec
from tests.support.command import babble
from tests.support.models import FAMILIES

# The command, up to where it would start its first process.
DRIVER = """
import sys
from megatron_alive.cli import main
from megatron_alive.driver import processes
def report(*_):
    from huggingface_hub.constants import HF_HUB_DISABLE_TELEMETRY
    print(HF_HUB_DISABLE_TELEMETRY, "torch" in sys.modules, flush=True)
    sys.exit(0)
processes.local_agent = report
sys.exit(main() or "It started nothing.")
"""
MATCHER = """
def match(answer, target):
    return answer == target

from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained({model!r})
"""
TOKENIZERS = """
import json, sys
from pathlib import Path
from megatron_alive.base.imports import keep_transformers_to_tokenizers
from megatron_alive.text.tokenizer import Tokenizer
keep_transformers_to_tokenizers()
text, *folders = sys.argv[1:]
tokenizers = [Tokenizer(Path(folder)) for folder in folders]
print(json.dumps([[each.encode(text), each.render_chat(text, None, None)] for each in tokenizers]))
assert "torch" not in sys.modules
"""
RANK = """
import gc, sys
from megatron_alive.actor import __main__ as rank
def report(*_, **__):
    print("megatron.core.timers" in sys.modules, "wandb" in sys.modules, gc.get_threshold() == (700, 10, 10))
    import wandb  # as a user's loss might
    sys.exit(0)
rank.Client = report
rank.main("127.0.0.1", "0")
"""
SERVER = """
import contextlib, gc, runpy, sys
_, module, *sys.argv[1:] = sys.argv
with contextlib.suppress(SystemExit):
    runpy.run_module(module, run_name="__main__")
import vllm.model_executor.kernels.linear
print(gc.get_stats()[2]["collections"] <= 1, gc.get_threshold() == (700, 10, 10))
print("xgrammar" in sys.modules, "ml_dtypes" in sys.modules, "cutlass" in sys.modules)
"""
# As a GPU's server starts its engine. Its main module would be this one, had it been run with -m.
SPAWNING = """
import gc, importlib.util, multiprocessing, sys
sys.modules["__main__"].__spec__ = importlib.util.find_spec("megatron_alive.rollout.vllm_plugin.serve")
with multiprocessing.get_context("spawn").Pool(1) as pool:
    print(pool.apply_async(gc.get_threshold).get(60)[0] > 10**6)
"""


def python(program, *arguments, **options):
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr
    return result


def test_the_driver_checks_a_run_without_torch_and_without_a_word_of_it(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    result = python(DRIVER, "train", *babble(tmp_path, tiny("qwen3")), cwd=tmp_path)
    assert result.stdout.endswith("True False\n") and "torch" not in result.stderr.lower()


def test_a_users_function_can_still_load_a_model(tiny, tmp_path):
    (tmp_path / "own.py").write_text(MATCHER.format(model=str(tiny("qwen3"))))
    result = python(DRIVER, "train", *babble(tmp_path, tiny("qwen3")), "selfplay.matcher=own.py:match", cwd=tmp_path)
    assert result.stdout.endswith("True\n")


def test_every_familys_tokenizer_is_the_same_without_torch(tiny):
    text, folders, expected = "Naïve  12345 + x = 7\n", [tiny(family) for family in FAMILIES], []
    for tokenizer in map(AutoTokenizer.from_pretrained, folders):
        chat = [{"role": "user", "content": text}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        expected.append([tokenizer.encode(text, add_special_tokens=False), prompt])
    assert json.loads(python(TOKENIZERS, text, *folders).stdout) == expected


@pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")
def test_a_rank_leaves_out_wandb_and_collects_again_after_its_imports():
    assert python(RANK).stdout.endswith("True False True\n")


@pytest.mark.slow
def test_a_cpu_server_leaves_out_a_gpus_packages_and_collects_again_after_its_imports(tiny):
    config = load_config("quickstart")
    spec = server_spec(config, decide_sharing(resolve(config).models, config.rollout, False), tiny("qwen3"), 64, False)
    result = python(SERVER, spec.command[2], "serve", "--help", env=os.environ | spec.environment)
    assert result.stdout.endswith("True True\nTrue False False\n")


def test_a_process_that_a_server_spawns_postpones_its_collections_too():
    assert python(SPAWNING).stdout == "True\n"
