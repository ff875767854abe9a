"""Every name that the package takes from Megatron, vLLM and torch exists, also where only a GPU would ask for it."""

import subprocess
import sys
from pathlib import Path

import pytest

from tools.check_names import missing_names

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def test_the_package():
    script = Path(__file__).parents[1] / "tools" / "check_names.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_check_finds_each_kind_of_mistake():
    source = """
import torch.distributed as dist
from unittest.mock import patch
from megatron.core.models.gpt import gpt_layer_specs
def only_on_a_gpu(on_gpu):
    from torch.nn.functional import silu, swish
    dist.get_rnak = dist.get_rank
    patch("torch.cuda.absent")
    return on_gpu and gpt_layer_specs.HAVE_TE and silu(1, inplace=True, fused=True)
import torch
torch.multiprocessing.spawn(print, nprocs=2, ranks=2)
"""
    assert set(missing_names(source)) == {
        (6, "torch.nn.functional.swish"),
        (7, "torch.distributed.get_rnak"),
        (8, "torch.cuda.absent"),
        (9, "megatron.core.models.gpt.gpt_layer_specs.HAVE_TE"),
        (9, "torch.nn.functional.silu(fused=)"),
        (11, "torch.multiprocessing.spawn(ranks=)"),
    }
