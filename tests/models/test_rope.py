"""RoPE's scalings, and its original length wherever config.json states it."""

import shutil

import pytest
import torch
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from megatron_alive.actor.attention.rotary import frequencies
from megatron_alive.models.architecture import read_architecture
from tests.support.models import edit_config

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 4.0},
    LLAMA_3,
    YARN,
    YARN | {"factor": None},
    YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.2},
    YARN | {"beta_fast": 1.0, "truncate": False, "mscale": 1.0, "mscale_all_dim": 0.7},
]


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize(("top", "inner"), [({ORIGINAL: 128}, {}), ({ORIGINAL: 128}, {ORIGINAL: 1024}), ({}, {})])
def test_the_frequencies_are_those_of_transformers(tiny, tmp_path, scaling, top, inner):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    edit_config(tmp_path, rope_parameters=scaling | inner | {"rope_theta": 500.0}, **top)
    architecture, theirs = read_architecture(tmp_path), LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path))
    angles, magnitude = frequencies(architecture)
    torch.testing.assert_close(angles, theirs.inv_freq, rtol=1e-6, atol=0)
    assert magnitude == pytest.approx(theirs.attention_scaling)
