"""`alive plan --trace` on small models, where each figure can be worked out another way."""

import json
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_alive import load_config
from megatron_alive.base.errors import RunError
from megatron_alive.config.gpus import CARDS
from megatron_alive.plan import run, trace
from megatron_alive.plan.estimate import checked_run
from megatron_alive.plan.gpus import H100, speeds
from megatron_alive.plan.tracing.device import HostTensorError, ShapesOnlyGpu
from megatron_alive.plan.tracing.rank import full_row
from tests.support.configs import HYBRID, WINDOWED, sizes
from tests.support.ranks import layout

SMALL = sizes("qwen3_moe", 3, 512, 8, 2, 0, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=256)
LOSSES = Path(__file__).parents[2] / "examples" / "losses.py"
OWN_LOSS = f"objective.loss={LOSSES}:early_tokens_first", "objective.entropy_bonus=0.01"
ENGINE = "actor.kernels=transformer_engine"


@pytest.fixture
def gpu():
    with ShapesOnlyGpu(H100, ()) as gpu:
        yield gpu


def test_a_product_is_priced_by_its_arithmetic_a_sum_by_its_bytes_and_a_view_at_nothing(gpu):
    matrix = torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta")
    matrix.T @ matrix
    assert (gpu.costs.flops, gpu.costs.launches) == (2 * 8192**3, 1)
    assert gpu.costs.seconds == pytest.approx(2 * 8192**3 / 700e12)
    matrix.view(-1) + matrix.view(-1)
    matrix[:1, :1].exp()
    assert gpu.costs.seconds == pytest.approx(2 * 8192**3 / 700e12 + 3 * matrix.nbytes / 2.8e12 + 4e-6)
    assert (gpu.costs.launches, gpu.peak_bytes) == (3, 2 * matrix.nbytes)


def test_a_fused_function_is_priced_by_what_each_kernel_reads_and_by_what_it_leaves(gpu):
    def normalise_and_count(rows, counts):
        counts.add_(1)
        return (rows.float().square() / rows.float().sum()).to(rows.dtype)

    rows, counts = (torch.empty(8192, size, dtype=torch.bfloat16, device="meta") for size in (8192, 4096))
    gpu.run_fused(normalise_and_count, 2, (rows, counts))
    held = rows.nbytes + counts.nbytes
    assert gpu.costs.seconds == pytest.approx((2 * held + held) / 2.8e12)
    assert (gpu.costs.launches, gpu.peak_bytes) == (2, held + rows.nbytes)


def test_a_fused_function_cannot_hide_a_product_or_a_tensor_on_the_host(gpu):
    matrix = torch.empty(64, 64, device="meta")
    with pytest.raises(RunError, match="would not count"):
        gpu.run_fused(torch.matmul, 1, (matrix, matrix))
    with pytest.raises(HostTensorError):
        gpu.run_fused(torch.mul, 1, (matrix, torch.zeros(64)))


def test_whatever_makes_the_host_wait_is_counted(gpu):
    values = torch.arange(5).to("meta")
    assert values.tolist() == [0, 1, 2, 3, 4]
    values.sum().item()
    values[torch.tensor([1, 2])]
    values.bincount(minlength=9)
    values.to("cpu", non_blocking=True)
    assert gpu.costs.host_syncs == 5


@pytest.mark.parametrize(
    "mixing",
    [
        lambda on_gpu, on_host: on_gpu * on_host,
        lambda on_gpu, on_host: on_host.add_(on_gpu),
        lambda on_gpu, on_host: torch.cat([on_gpu, on_host]),
        lambda on_gpu, on_host: on_gpu.index_select(0, on_host.long()),
        lambda on_gpu, on_host: on_host[on_gpu.long()],
        lambda _, on_host: torch.ops.c10d.send([on_host], torch.distributed.ProcessGroup(0, 2).boxed(), 1, 0),
    ],
)
def test_a_tensor_on_the_host_is_refused_where_cuda_refuses_it(gpu, mixing):
    on_gpu = torch.zeros(4, device="meta") * torch.tensor(2.0)  # A scalar may stay on the host.
    with pytest.raises(HostTensorError, match=r"shape \[4\] was left on the host"):
        mixing(on_gpu, torch.zeros(4))


@pytest.mark.parametrize("name", CARDS)
def test_no_gpu_is_taken_to_beat_its_data_sheet(name):
    card, assumed = CARDS[name], speeds(name)
    assert assumed.memory < card.memory_gb_s * 1e9 and assumed.link < card.link_gb_s * 1e9
    assert assumed.products < card.bf16_tflops * 1e12 and assumed.float32_products < card.fp32_tflops * 1e12


@pytest.mark.parametrize(("tokens", "tensor"), [(16384, 1), (5001, 2), (40, 1), (60000, 8)])
def test_the_traced_row_is_full(tokens, tensor):
    row = full_row(checked_run(load_config("qwen3-4b", f"parallel.tensor={tensor}")), tokens)
    assert tokens - tensor < len(row.tokens) <= tokens
    assert row.sources.max() == len(row.tokens) - 1


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["torch", "transformer_engine"])
def test_its_flops_are_those_that_torch_counts_in_transformers_with_attention_by_hand(plan, tmp_path, kernels):
    from transformers import AutoConfig, AutoModelForCausalLM

    model = sizes("qwen3", 2, 512, 8, 2, 1024, vocab_size=4096)
    found = plan("gpu", "actor.recompute=false", f"actor.kernels={kernels}", "--trace", "--json", model=model)["trace"]
    row = full_row(checked_run(load_config("gpu", f"model.path={tmp_path}")), 8192)
    with torch.device("meta"):
        plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model))
        with FlopCounterMode(display=False) as counter:
            plain(torch.zeros(1, 8192, dtype=torch.long), logits_to_keep=len(row.labels)).logits.sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    attention = 2 * 3.5 * 4 * 8 * 128 * float((row.positions + 1).sum())
    assert found["flops"] == pytest.approx(products + attention, rel=1e-6)
    assert (found["layers"], found["tokens"], found["exchange_seconds"]) == (kernels, 8192, 0)
    assert products / 700e12 + attention / 400e12 < found["seconds"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        [*layout(tensor=2, pipeline=2, data=8, expert=16), "objective.algorithm=gspo", "objective.load_balancing=0.1"],
        ["optimizer.offload=true", "objective.solver_kl=0.1", "actor.freeze_router=true", *OWN_LOSS],
        ["plan.response_share=0.01", "actor.compile=false", "actor.recompute=true"],
        [*layout(tensor=2, expert=2), "lora.rank=16", "objective.solver_kl=0.1", "model.float32_head=true", ENGINE],
        [*layout(pipeline=3), "model.dtype=float32", "actor.recompute=false", "actor.kernels=torch"],
    ],
)
def test_other_paths_are_traced_and_the_quick_estimate_is_within_15_percent(plan, settings):
    result = plan("gpu", *settings, "--trace", "--json", model=SMALL)
    stage = result["stages"][result["trace"]["stage"]]
    estimate = sum(stage[kind] for kind in ("weights", "gradients", "optimizer", "activations"))
    assert estimate == pytest.approx(result["trace"]["peak_bytes"], rel=0.15)


@pytest.mark.slow
def test_latent_attention_a_shared_expert_and_a_dense_layer_are_traced(plan):
    experts = {"n_routed_experts": 16, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
    latent = {"kv_lora_rank": 128, "q_lora_rank": 192, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    model = sizes("deepseek_v3", 6, 512, 8, 8, 1024, v_head_dim=128, **experts, **latent)
    result = plan("gpu", *layout(tensor=2, expert=2), "--trace", "--json", model=model)
    stage = result["stages"][result["trace"]["stage"]]
    estimate = sum(stage[kind] for kind in ("weights", "gradients", "optimizer", "activations"))
    assert estimate == pytest.approx(result["trace"]["peak_bytes"], rel=0.15)


FEW = {"num_hidden_layers": 4, "vocab_size": 4096}
FEW_HYBRID = HYBRID | FEW | {"layer_types": HYBRID["layer_types"][:4], "num_experts": 32}
DENSE_HYBRID = FEW_HYBRID | {"model_type": "qwen3_5_text", "intermediate_size": 6144}
FEW_WINDOWED = WINDOWED | FEW | {"layer_types": WINDOWED["layer_types"][:4]}
EXTENDED = pytest.mark.extended


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (FEW_HYBRID, [*layout(tensor=2, expert=2), "actor.kernels=torch", "actor.recompute=false"]),
        pytest.param(DENSE_HYBRID, [ENGINE, "actor.recompute=true"], marks=EXTENDED),
        pytest.param(DENSE_HYBRID, ["actor.kernels=torch", "actor.recompute=true"], marks=EXTENDED),
        pytest.param(FEW_HYBRID, [*layout(pipeline=2), ENGINE, "lora.rank=16"], marks=EXTENDED),
        pytest.param(FEW_WINDOWED, [*layout(data=8, expert=8), ENGINE, "actor.recompute=true"], marks=EXTENDED),
    ],
)
def test_the_activations_of_each_kind_of_layer_are_within_15_percent(plan, model, settings):
    result = plan("gpu", *settings, "--trace", "--json", model=model)
    stage = result["stages"][result["trace"]["stage"]]
    traced = result["trace"]["peak_bytes"] - sum(stage[kind] for kind in ("weights", "gradients", "optimizer"))
    assert stage["activations"] == pytest.approx(traced, rel=0.15)


@pytest.mark.parametrize("window", [1, 4, 9, 100])
def test_attention_in_a_window_is_charged_with_the_pairs_that_it_scores(gpu, window):
    query, key = (torch.empty(tokens, 2, 8, dtype=torch.bfloat16, device="meta") for tokens in (9, 17))
    edges = (torch.tensor(own, dtype=torch.int32).to("meta") for own in ([0, 5, 9], [0, 5, 17]))
    torch.ops.aten._flash_attention_forward(
        query, key, key, *edges, 5, 12, 0.0, True, False, window_size_left=window - 1
    )
    places = [*range(1, 6), *range(9, 13)]  # The second segment's four queries are the last of its twelve keys.
    assert gpu.costs.flops == 4 * 2 * 8 * sum(min(place, window) for place in places)


@pytest.mark.slow
def test_without_transformer_engines_python_it_traces_torchs_layers_and_says_so(plan, monkeypatch):
    monkeypatch.setattr(trace, "transformer_engine_folder", lambda: None)
    text = plan("qwen3-30b-a3b-base", "--trace", "--gpu", "h100", model=SMALL)
    assert "The fullest trainer GPU, with Transformer Engine's layers" in text
    assert "torch's layers, torch.compile, AdamW\n" in text and "whose Python is not here" in text
    assert "recomputing nothing" in text
    assert "traced on shapes alone for the h100" in text
    assert "By the trace and the headroom it fits" in text


FORGETFUL_RANK = """
from megatron_alive.plan.tracing import rank
from megatron_alive.actor.patches.cpu import skip_gpu_imports
skip_gpu_imports()
from megatron_alive.actor.microbatch import Microbatch
to_gpu = Microbatch._tensor
Microbatch._tensor = lambda batch, own: rank.torch.from_numpy(own) if own.dtype.kind == "f" else to_gpu(batch, own)
rank.main()
"""


@pytest.mark.slow
def test_a_trainer_that_leaves_a_tensor_on_the_host_fails_the_trace(tmp_path, monkeypatch):
    (tmp_path / "forgetful_rank.py").write_text(FORGETFUL_RANK)
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(trace, "RANK_MODULE", "forgetful_rank")
    with pytest.raises(RunError, match=r"(?s)stage 0 failed.*was left on the host.*microbatch\.py"):
        trace.trace_fullest(checked_run(load_config("gpu", f"model.path={tmp_path}")), [0], 1024)


def small_trace(kind):
    return trace.Trace("h20", "", 0, 1, 1, 1, 1, 1.0, 1.0, 1.0, peak_bytes=30 * 10**9, layers=kind)


@pytest.mark.parametrize(("kind", "fits"), [("transformer_engine", True), ("torch", False)])
def test_only_a_trace_of_the_runs_own_layers_overrules_the_estimate(plan, monkeypatch, kind, fits):
    monkeypatch.setattr("megatron_alive.plan.estimate.trace_fullest", lambda *_: small_trace(kind))
    settings = "qwen3-30b-a3b-base-separate", "actor.recompute=false", "--json"
    assert not plan(*settings)["fits"]
    assert plan(*settings, "--trace")["fits"] is fits


def test_auto_plans_for_transformer_engine_only_where_it_is_installed(monkeypatch, tmp_path):
    """The test's package stands for an installed one, and would fail if it were imported."""
    package = tmp_path / "packages" / "transformer_engine"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("raise RuntimeError")
    monkeypatch.setattr(run, "_installed_folder", run._installed_folder.__wrapped__)
    monkeypatch.setattr("sys.path", [])
    assert run.planned_layers("auto") == "torch"

    monkeypatch.setattr("sys.path", [str(package.parent)])
    assert run.planned_layers("auto") == "transformer_engine"
    assert run.planned_layers("torch") == "torch"
    assert run.transformer_engine_folder() == package.parent


@pytest.mark.parametrize(("bucket_mb", "fits"), [(512, True), (50_000, False)])
def test_with_a_trace_the_verdict_still_counts_publishing(plan, monkeypatch, bucket_mb, fits):
    monkeypatch.setattr("megatron_alive.plan.estimate.trace_fullest", lambda *_: small_trace("transformer_engine"))
    assert plan("qwen3-30b-a3b-base", f"rollout.bucket_mb={bucket_mb}", "--trace", "--json")["fits"] is fits
