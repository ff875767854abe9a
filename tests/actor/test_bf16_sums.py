"""Sums of many terms in bf16, on this machine's device: in attention, the experts and the head."""

import random
from unittest.mock import Mock

import pytest
import torch

from megatron_alive.actor.attention import tree as attention
from tests.support.attention import DEVICE, by_flash, ours_and_dense

pytestmark = [pytest.mark.slow, pytest.mark.parity, pytest.mark.gpu_path, pytest.mark.filterwarnings("ignore")]

# Rounding to bf16's 8 bits leaves about 0.2% of a tensor's norm, and a kernel does so two or three times.
ROUNDING = 0.005


def error(ours, exact):
    return float((ours.float() - exact).norm() / exact.norm())


@pytest.mark.parametrize("limit", [attention.COPY_LIMIT, 10**9], ids=["merged", "copied"])
def test_a_prefix_of_1000_tokens_with_250_branches_and_heads_of_128(monkeypatch, limit):
    monkeypatch.setattr(attention, "COPY_LIMIT", limit)
    prefix = random.Random(0).choices(range(99), k=1000)
    sequences = [(prefix, [n] * 5) for n in range(250)]
    ours, exact = ours_and_dense(by_flash, sequences, torch.bfloat16, heads=(2, 1, 1), head_size=128)
    assert max(map(error, ours, exact)) < ROUNDING
    assert max(error(own[:1000], right[:1000]) for own, right in zip(ours, exact, strict=True)) < ROUNDING


def test_the_outputs_of_eight_experts_are_summed_in_float32_and_alike_in_any_row():
    from megatron.core.transformer.moe import token_dispatcher

    from megatron_alive.actor.patches.dispatcher import sum_experts_in_order

    def through_experts(tokens, routing_map):
        """Expert e multiplies by its own factor."""
        copies, _, index, *_ = token_dispatcher.permute(
            tokens, routing_map, probs=routing_map.float(), num_out_tokens=8 * len(tokens), fused=False
        )
        scaled = copies * factors.repeat_interleave(routing_map.sum(0))[:, None]
        return token_dispatcher.unpermute(scaled, index, restore_shape=tokens.shape, fused=False)

    sum_experts_in_order()
    torch.manual_seed(0)
    tokens, upstream = torch.randn(2, 500, 64, device=DEVICE).bfloat16()
    factors = (torch.rand(128, device=DEVICE) + 0.5).bfloat16()
    chosen = torch.rand(500, 128, device=DEVICE).topk(8).indices
    routing_map = torch.zeros(500, 128, dtype=torch.bool, device=DEVICE).scatter_(1, chosen, True)

    output = through_experts(tokens.requires_grad_(), routing_map)
    (gradient,) = torch.autograd.grad(output, tokens, upstream)
    for ours, source in ((output, tokens), (gradient, upstream)):
        # Eight bf16 terms of one sign and like size add up exactly in float32, so only one rounding is right.
        assert ours.equal((source[:, None] * factors[chosen][..., None]).double().sum(1).bfloat16())
    assert through_experts(tokens[100:200], routing_map[100:200]).equal(output[100:200])


def test_a_token_that_predicts_1000_branches_gets_their_whole_gradient():
    from megatron_alive.actor.logprobs import select_rows

    hidden = torch.ones(3, 8, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    select_rows(hidden, torch.tensor([1] * 1000 + [2], device=DEVICE)).sum().backward()
    assert hidden.grad[:, 0].tolist() == [0, 1000, 1]  # Adding ones in bf16 stops at 256.


def test_grouped_products_are_the_separate_ones_also_for_experts_without_tokens():
    from megatron_alive.actor.torch_layers.products import GroupedProducts, SeparateProducts

    torch.manual_seed(0)
    counts = [0, 3, 0, 257, 0]
    rows, gradient, weights = (
        torch.randn(shape, device=DEVICE).bfloat16() for shape in ((260, 64), (260, 32), (5, 32, 64))
    )
    grouped, separate = GroupedProducts(counts, torch.device(DEVICE)), SeparateProducts(counts)
    assert error(grouped.multiply(rows, weights.mT), separate.multiply(rows.float(), weights.mT.float())) < ROUNDING
    torch.full_like(weights, torch.nan)  # The next result is likely to get this memory.
    ours = grouped.weight_gradient(gradient, rows)
    assert error(ours, separate.weight_gradient(gradient.float(), rows.float())) < ROUNDING
    assert not ours[0::2].any()


@pytest.mark.parametrize("has_grouped_kernel", [False, True])
def test_loras_factors_of_experts_get_the_gradients_of_the_merged_weights(has_grouped_kernel):
    """A rank of 3 is not one that the grouped kernel takes."""
    from megatron_alive.actor.torch_layers.experts import StackedExperts, note_factors

    torch.manual_seed(0)
    counts, shapes = [0, 40, 216], [(3, 64, 48), (3, 48, 32)]
    sizes = {"moe_ffn_hidden_size": 32, "hidden_size": 48, "add_bias_linear": False, "params_dtype": torch.bfloat16}
    config = Mock(**sizes, activation_func_clamp_value=None)
    experts = StackedExperts(torch.device(DEVICE), has_grouped_kernel, 3, config, Mock())
    tokens, gradient = torch.randn(2, 256, 48, device=DEVICE).bfloat16()
    factors, merged = [], []
    for stack, (count, outputs, inputs) in zip((experts.linear_fc1, experts.linear_fc2), shapes, strict=True):
        a, b = (torch.randn(count, *shape, device=DEVICE).bfloat16() / 4 for shape in ((3, inputs), (outputs, 3)))
        factors += [a.requires_grad_(), b.requires_grad_()]
        merged.append(torch.randn(count, outputs, inputs, device=DEVICE) / 8 + b.float() @ a.float())
        stack._parameters["weight"] = note_factors(merged[-1].detach().bfloat16(), a, b)
    output, _ = experts(tokens, torch.tensor(counts), torch.ones(256, device=DEVICE))

    plain = []
    for own, fc1, fc2 in zip(tokens.float().split(counts), *merged, strict=True):
        gate, up = (own @ fc1.T).chunk(2, dim=1)
        plain.append((torch.nn.functional.silu(gate) * up) @ fc2.T)
    exact = torch.autograd.grad(torch.cat(plain), factors, gradient.float())
    for ours, expected in zip(torch.autograd.grad(output, factors, gradient), exact, strict=True):
        assert error(ours, expected.float()) < 2 * ROUNDING  # They pass through two kernels.
