"""Real Megatron ranks against the method in plain transformers.

A test of the layers runs on this machine's own device, and again on the simulated GPU, with Transformer Engine's.
"""

import random
from itertools import combinations, takewhile
from pathlib import Path
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch

from megatron_alive.actor.delta_net.strands import CHUNK
from megatron_alive.actor.messages import Recomputation
from megatron_alive.driver.memory import TrainerMemory
from megatron_alive.models.architecture import read_architecture
from tests.support import reference
from tests.support.models import VOCABULARY, largest_difference, load_model, response_logprobs, stored_tensors
from tests.support.ranks import GPUS, actor_config, export, layout, ranks, train_steps

pytestmark = [pytest.mark.slow, pytest.mark.parity, pytest.mark.gpu_path]

STEPS = [reference.make_samples(seed, documents=4) for seed in (1, 2)]
# A delta net hands a state on only from a node that is longer than its chunk. These rows do so twice.
LONG_STEPS = [reference.make_samples(seed, documents=2, longer_by=CHUNK) for seed in (1, 2)]
# Adam divides by a gradient's size, so with the usual 1e-8 it would blow up the rounding of one that is nearly 0.
RATE, EPSILON = 1e-3, 1e-5
# Four updates move a weight by up to 4e-3. Float32's rounding leaves about 1e-6.
TOLERANCE = 1e-5
CLIPS = {"grpo": (0.02, 0.03), "cispo": (0.02, 0.03), "gspo": (3e-4, 4e-4)}
# For what lies above the layers, and so cannot fail with only one kind of them.
once = pytest.mark.parametrize("simulated_gpu", [not GPUS])
once_natively = pytest.mark.parametrize("simulated_gpu", [False])


TRAINED_PLAINLY = {}


def trained_plainly(*arguments, **options):
    """Many cases share their plain version."""
    key = repr((arguments, options))
    if key not in TRAINED_PLAINLY:
        TRAINED_PLAINLY[key] = reference.train(*arguments, **options)
    return TRAINED_PLAINLY[key]


@pytest.fixture
def run(tmp_path_factory, simulated_gpu):
    def train(model, steps, *settings, prepare=None):
        folder = reference.write_steps(tmp_path_factory.mktemp("run"), steps)
        config = actor_config(model, f"optimizer.lr={RATE}", f"optimizer.epsilon={EPSILON}", *settings)
        with ranks(config, simulated_gpu, prepare) as actor:
            metrics = train_steps(actor, folder, range(1, len(steps) + 1))
            return export(actor, folder / "hf"), metrics

    return train


@pytest.fixture
def assert_parity(run):
    def compare(model, algorithm, *settings, steps=STEPS, updates=2, **options):
        low, high = CLIPS[algorithm]
        expected, history = trained_plainly(model, steps, algorithm, low, high, updates, RATE, EPSILON, **options)
        objective = {"algorithm": algorithm, "clip_low": low, "clip_high": high, "updates_per_step": updates}
        trained, metrics = run(model, steps, *(f"objective.{k}={v}" for k, v in objective.items()), *settings)

        assert largest_difference(expected, load_model(model)) > 100 * TOLERANCE
        assert largest_difference(expected, load_model(trained)) < TOLERANCE
        for ours, theirs in zip(metrics, history, strict=True):
            assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
            assert ours["clipped"] == pytest.approx(theirs["clipped"])
            assert ours["clipped/update_1"] == 0
            kl = {key: value for key, value in ours.items() if key.startswith(("kl/", "entropy/"))}
            assert kl == pytest.approx(theirs["kl"], rel=1e-3)
        return metrics

    return compare


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [("llama", "grpo"), ("qwen2", "grpo"), ("qwen3", "grpo"), ("qwen3_moe", "gspo"), ("mixtral", "gspo")],
)
def test_two_steps_of_two_updates_give_the_plain_versions_weights(assert_parity, tiny, family, algorithm):
    for step in assert_parity(tiny(family), algorithm):
        assert 0.1 < step["clipped/update_2"] < 0.9
        assert step["tokens/trained"] < 0.6 * step["tokens/unshared"]


OVERLAP = "actor.overlap_communication=true"
LAYOUTS = {
    "tp2": layout(tensor=2),
    "ep2": layout(expert=2, data=2),
    "pp2": layout(pipeline=2),
    "dp3": [*layout(data=3), OVERLAP],
    "tp2-ep2-pp2-recomputed": [*layout(tensor=2, expert=2, pipeline=2), "actor.recompute=true"],
    "tp2-pp2-dp2-ep4": [*layout(tensor=2, pipeline=2, data=2, expert=4), OVERLAP],
}


@once
@pytest.mark.parametrize("name", ["tp2", "ep2", "pp2", "dp3"])
def test_each_kind_of_parallelism_gives_the_same_weights(assert_parity, tiny, name):
    assert_parity(tiny("qwen3_moe"), "gspo", *LAYOUTS[name], "actor.row_tokens=96")


@pytest.mark.parametrize("name", ["tp2-ep2-pp2-recomputed", "tp2-pp2-dp2-ep4"])
def test_mixes_of_them_give_the_same_weights(assert_parity, tiny, name):
    assert_parity(tiny("qwen3_moe"), "gspo", *LAYOUTS[name], "actor.row_tokens=96")


@pytest.mark.parametrize("family", ["qwen2_moe", "olmoe", "granitemoe", "glm4_moe", "glm4_moe_lite", "deepseek_v3"])
def test_every_other_moe_family_at_tp2_ep2_pp2(assert_parity, tiny, family):
    assert_parity(tiny(family), "gspo", *LAYOUTS["tp2-ep2-pp2-recomputed"])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "gpt_oss"])
def test_families_with_two_kinds_of_layer_at_tp2_ep2_pp2(assert_parity, tiny, family):
    assert_parity(tiny(family), "gspo", *LAYOUTS["tp2-ep2-pp2-recomputed"], steps=LONG_STEPS)


@pytest.mark.parametrize("family", ["qwen3_5", "mistral"])
def test_dense_families_with_a_delta_net_or_a_window_at_tp2_pp2(assert_parity, tiny, family):
    assert_parity(tiny(family), "gspo", *layout(tensor=2, pipeline=2), "actor.recompute=true", steps=LONG_STEPS)


@once
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "gpt_oss"])
def test_two_kinds_of_layer_in_short_rows_with_torchs_layers_and_overlap(assert_parity, tiny, family):
    settings = "actor.kernels=torch", "actor.row_tokens=64", OVERLAP, *layout(expert=2, data=2)
    assert_parity(tiny(family), "gspo", *settings)


def test_the_long_rows_have_nodes_shorter_than_the_convolution_and_longer_than_a_chunk_or_window(tiny):
    branches = {tuple(own["prompt_ids"] + own["response_ids"][:-1]) for own in LONG_STEPS[0]}
    forks = {
        tuple(takewhile(lambda ids: ids[0] == ids[1], zip(*pair, strict=False))) for pair in combinations(branches, 2)
    }
    short = [fork for fork in forks if fork and any(fork[:-length] in forks for length in (1, 2))]
    assert short and read_architecture(tiny("qwen3_5_moe")).features.delta_net.taps == 4
    lengths = set(map(len, forks))
    assert min(lengths) > CHUNK and max(lengths) - min(lengths) > CHUNK
    assert min(lengths) > max(read_architecture(tiny(own)).features.window for own in ("gpt_oss", "mistral"))


def chain_the_nodes():
    from megatron_alive.actor.attention.tree import Tree

    Tree.parents = property(lambda tree: list(range(-1, len(tree.nodes) - 1)))


@once_natively
def test_a_state_that_ran_along_the_row_would_be_noticed(run, tiny):
    model = tiny("qwen3_5_moe")
    expected, _ = trained_plainly(model, LONG_STEPS, "gspo", *CLIPS["gspo"], 2, RATE, EPSILON)
    settings = "objective.algorithm=gspo", "objective.updates_per_step=2"
    for prepare, is_right in ((None, True), (chain_the_nodes, False)):
        difference = largest_difference(expected, load_model(run(model, LONG_STEPS, *settings, prepare=prepare)[0]))
        assert difference < TOLERANCE if is_right else difference > 100 * TOLERANCE


@once_natively
@pytest.mark.parametrize("averaging", ["sequence", "token"])
def test_the_averagings_other_than_the_default_at_tp2_ep2_pp2_with_weighted_samples(assert_parity, tiny, averaging):
    model = tiny("qwen3_moe")
    steps = [[own | {"weight": 0.4} if own["term"] == "fcp" else own for own in step] for step in STEPS]
    chosen, default = (
        trained_plainly(model, steps, "gspo", *CLIPS["gspo"], 2, RATE, EPSILON, averaging=own)[0]
        for own in (averaging, "auto")
    )
    assert largest_difference(chosen, default) > 10 * TOLERANCE
    settings = f"objective.averaging={averaging}", *LAYOUTS["tp2-ep2-pp2-recomputed"]
    assert_parity(model, "gspo", *settings, steps=steps, averaging=averaging)


TP2_PP2 = [*layout(tensor=2, pipeline=2), "actor.row_tokens=96"]


def plain_weights(model, algorithm, **options):
    return trained_plainly(model, STEPS, algorithm, *CLIPS["grpo"], 2, RATE, EPSILON, **options)[0]


@once_natively
def test_cispo_at_tp2_pp2(assert_parity, tiny):
    model = tiny("qwen3_moe")
    assert largest_difference(plain_weights(model, "cispo"), plain_weights(model, "grpo")) > 10 * TOLERANCE
    for step in assert_parity(model, "cispo", *TP2_PP2):
        assert 0.1 < step["clipped/update_2"] < 1


def test_the_entropy_bonus_at_tp2_pp2_with_a_temperature_and_importance_weights(assert_parity, tiny):
    model, options = tiny("qwen3_moe"), {"temperature": 0.7, "importance": True}
    with_bonus = plain_weights(model, "grpo", entropy_bonus=0.5, **options)
    assert largest_difference(with_bonus, plain_weights(model, "grpo", **options)) > 10 * TOLERANCE
    settings = "objective.entropy_bonus=0.5", "selfplay.temperature=0.7", "objective.importance_weights=true"
    assert_parity(model, "grpo", *settings, *TP2_PP2, entropy_bonus=0.5, **options)


@once_natively
def test_the_example_of_a_users_own_loss_at_tp2_pp2(run, tiny):
    def sapo(new, old, advantage):
        temperature = 1.0 if advantage > 0 else 1.05
        return -4 / temperature * torch.sigmoid(temperature * ((new - old).exp() - 1)) * advantage

    model, example = tiny("qwen3_moe"), Path(__file__).parents[2] / "examples" / "losses.py"
    expected = plain_weights(model, sapo)
    assert largest_difference(expected, plain_weights(model, "grpo")) > 10 * TOLERANCE
    trained, metrics = run(model, STEPS, f"objective.loss={example}:sapo", "objective.updates_per_step=2", *TP2_PP2)
    assert largest_difference(expected, load_model(trained)) < TOLERANCE
    assert metrics[0]["clipped"] is None


@pytest.mark.parametrize(
    ("settings", "simulated_gpu"), [([*layout(data=3), OVERLAP], False), (["optimizer.offload=true"], not GPUS)]
)
def test_a_delta_nets_decay_trains_in_float32_in_a_bf16_model(run, tiny, settings):
    model = tiny("qwen3_5_moe")
    trained, _ = run(model, STEPS, *BF16, *settings, "optimizer.lr=1e-5")
    before, after = stored_tensors(model), stored_tensors(trained)
    decays = [name for name in before if name.endswith("A_log")]
    moved = torch.cat([after[name] - before[name] for name in decays]).abs()
    assert len(moved) == 8 and moved.min() > 0 and moved.max() < 1e-4  # bfloat16's spacing is 100 times that


@once
def test_a_routers_bias_keeps_its_float32_values_in_bf16(run, tiny):
    model = tiny("deepseek_v3", num_hidden_layers=3)
    trained, _ = run(model, STEPS[:1], *BF16, *layout(pipeline=2))
    before, after = stored_tensors(model), stored_tensors(trained)
    biases = [name for name in before if name.endswith("e_score_correction_bias")]
    assert len(biases) == 2 and all(before[name].equal(after[name]) for name in biases)
    assert {tensor.dtype for name, tensor in after.items() if name not in biases} == {torch.bfloat16}


@pytest.mark.parametrize("name", ["ep2", "dp3", "tp2-pp2-dp2-ep4"])
@once
def test_ranks_without_samples_and_experts_without_tokens(assert_parity, tiny, name):
    def lone(document, advantage):
        return {"document": document, "term": "solver", "prompt_ids": [5], "response_ids": [9], "advantage": advantage}

    # The second step's first update has nothing to learn from, and still steps.
    steps = [[lone(0, 1.0), lone(1, -1.0)], [lone(0, 0.0), lone(1, 2.0)]]
    metrics = assert_parity(tiny("qwen3_moe"), "gspo", *LAYOUTS[name], steps=steps)
    assert metrics[0]["experts/unused"] >= 0.25


@pytest.mark.parametrize("row_tokens", [1, 60])
@once
def test_the_size_of_a_micro_batch_does_not_change_the_gradient(assert_parity, tiny, row_tokens):
    assert_parity(tiny("qwen3"), "grpo", f"actor.row_tokens={row_tokens}")


@pytest.mark.parametrize(("layers", "stages"), [(2, 2), (5, 4)])
def test_tied_embeddings_across_even_and_uneven_stages(assert_parity, tiny, layers, stages):
    assert_parity(tiny("llama", num_hidden_layers=layers), "grpo", *layout(pipeline=stages), "actor.row_tokens=96")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "olmoe"])
def test_more_tensor_ranks_than_key_value_heads_and_a_vocabulary_they_do_not_divide(assert_parity, tiny, family):
    assert_parity(tiny(family), "grpo", *layout(tensor=4))


@pytest.mark.parametrize(("family", "algorithm"), [("qwen3", "grpo"), ("qwen3_moe", "gspo")])
@once
def test_kl_importance_weights_and_temperature(assert_parity, tiny, family, algorithm):
    settings = ["objective.constructor_kl=0.3", "objective.solver_kl=0.1", "objective.importance_weights=true"]
    options = {"kl": (0.3, 0.1), "importance": True, "temperature": 0.7}
    assert_parity(tiny(family), algorithm, *settings, "selfplay.temperature=0.7", *layout(pipeline=2), **options)


@once
def test_kl_is_reported_only_for_the_term_that_has_it_and_counts_each_token_once(assert_parity, tiny):
    settings = ["objective.solver_kl=0.1", *layout(tensor=2, data=2), "actor.row_tokens=96"]
    for step in assert_parity(tiny("qwen3"), "grpo", *settings, kl=(0, 0.1)):
        assert step["kl/solver"] > 0 and "kl/constructor" not in step


@pytest.mark.parametrize("router", [{"norm_topk_prob": False}, {"num_experts_per_tok": 1}])
def test_routers_that_do_not_renormalise_or_choose_one_expert(assert_parity, tiny, router):
    assert_parity(tiny("qwen3_moe", **router), "gspo")


@once
def test_gates_with_more_tensor_ranks_than_key_value_heads(assert_parity, tiny):
    assert_parity(tiny("qwen3_5_text", linear_num_key_heads=4), "grpo", *layout(tensor=4))


@once_natively
def test_a_frozen_routers_bias_is_frozen_too(assert_parity, tiny):
    assert_parity(tiny("gpt_oss"), "gspo", "actor.freeze_router=true", frozen=("router.weight", "router.bias"))


def test_a_frozen_router(assert_parity, tiny):
    settings = ["actor.freeze_router=true", *layout(tensor=2, expert=2)]
    assert_parity(tiny("qwen3_moe"), "gspo", *settings, frozen="mlp.gate.weight")


@pytest.mark.parametrize("name", ["pp2", "tp2-ep2-pp2-recomputed"])
def test_replayed_routing_uses_the_experts_of_the_old_weights(assert_parity, tiny, name):
    model = tiny("qwen3_moe")
    free, replayed = (
        trained_plainly(model, STEPS, "gspo", *CLIPS["gspo"], 2, RATE, EPSILON, replay_routing=replay)[0]
        for replay in (False, True)
    )
    assert largest_difference(free, replayed) > 10 * TOLERANCE
    assert_parity(model, "gspo", "actor.replay_routing=true", *LAYOUTS[name], replay_routing=True)


def test_the_samplers_routes_are_followed_and_fcp_shares_those_of_its_query(assert_parity, tiny, simulated_gpu):
    model = tiny("qwen3_moe")
    sizes = read_architecture(model)
    steps = [reference.with_random_routes(step, sizes.layers, sizes.experts, sizes.active_experts) for step in STEPS]
    free, followed = (
        trained_plainly(model, own, "gspo", *CLIPS["gspo"], 2, RATE, EPSILON, kl=(0.1, 0.1), replay_routing=True)[0]
        for own in (STEPS, steps)
    )
    assert largest_difference(free, followed) > 100 * TOLERANCE
    # Rows this short separate FCP's sequences from the solutions whose routes they take.
    own = LAYOUTS["tp2-ep2-pp2-recomputed"] if simulated_gpu else ["actor.row_tokens=24"]
    settings = "actor.replay_routing=sampler", "objective.constructor_kl=0.1", "objective.solver_kl=0.1", *own
    assert_parity(model, "gspo", *settings, steps=steps, kl=(0.1, 0.1), replay_routing=True)


@once_natively
@pytest.mark.parametrize("band", ["token_band", "sequence_band"])
def test_what_lies_outside_a_band_has_no_policy_loss(assert_parity, tiny, band):
    for step in assert_parity(tiny("qwen3"), "gspo", f"objective.{band}=[0.7, 1.5]", **{band: (0.7, 1.5)}):
        assert 0.1 < step["masked"] < 0.9


def test_the_load_balancing_loss_is_off_unless_asked_for(run, tiny):
    model = tiny("qwen3_moe", router_aux_loss_coef=0.5, output_router_logits=True)
    idle = [[sample | {"advantage": 0.0} for sample in STEPS[0] if "advantage" in sample]]
    # A KL term makes the samples run, and at the starting weights it has no gradient.
    assert run(model, idle, "objective.solver_kl=1")[1][0]["grad_norm"] == 0
    one, split = (run(model, idle, "objective.load_balancing=0.01", *sizes) for sizes in ([], layout(pipeline=2)))
    assert one[1][0]["grad_norm"] > 0
    assert split[1][0]["grad_norm"] == pytest.approx(one[1][0]["grad_norm"], rel=1e-4)


BF16 = ["model.dtype=bfloat16", "objective.algorithm=gspo", "objective.updates_per_step=2", "actor.row_tokens=96"]


def assert_as_near_to_float32_as_transformers_bf16(run, model, steps, *layout):
    """bf16 has no fixed tolerance, since rounding also flips experts. The yardstick is transformers' own error."""
    start = load_model(model).state_dict()

    def change(trained):
        return torch.cat([(tensor.float() - start[name]).flatten() for name, tensor in trained.state_dict().items()])

    # With an epsilon of 1 Adam's first update is all but proportional to the gradient, and a large rate lifts it
    # above the weights' own rounding.
    arguments = model, steps, "gspo", *CLIPS["gspo"], 1, 30.0, 1.0
    exact = change(trained_plainly(*arguments)[0])
    yardstick = (change(trained_plainly(*arguments, dtype=torch.bfloat16)[0]) - exact).norm() / exact.norm()
    settings = ["objective.updates_per_step=1", "optimizer.lr=30", "optimizer.epsilon=1"]
    trained, _ = run(model, steps, *BF16, *layout, *settings)
    error = (change(load_model(trained)) - exact).norm() / exact.norm()
    assert error < 1.5 * yardstick < 0.3


@pytest.mark.parametrize("name", ["pp2", "tp2-ep2-pp2-recomputed"])
def test_bf16_is_as_near_to_float32_as_transformers_bf16_is(run, tiny, name):
    model = tiny("qwen3_moe", dtype=torch.bfloat16)
    assert_as_near_to_float32_as_transformers_bf16(run, model, STEPS[:1], *LAYOUTS[name])


@once
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_so_is_bf16_with_two_kinds_of_layer_and_it_repeats_its_logprobs_to_the_bit(run, tiny, family):
    model, sizes = tiny(family, dtype=torch.bfloat16), [*layout(tensor=2, expert=2), "actor.recompute=true"]
    assert_as_near_to_float32_as_transformers_bf16(run, model, LONG_STEPS[:1], *sizes, "actor.row_tokens=1024")
    exact = "optimizer.lr=0", "objective.algorithm=grpo", "objective.clip_low=0", "objective.clip_high=0"
    _, (metrics,) = run(model, LONG_STEPS[:1], *BF16, *sizes, *exact, "actor.row_tokens=1024")
    assert metrics["clipped"] == 0 < metrics["grad_norm"]


@pytest.mark.parametrize("simulated_gpu", [True])
def test_the_flex_dispatcher_is_too(run, tiny):
    settings = "actor.dispatcher=flex", "actor.recompute=true", *layout(expert=2, data=2)
    assert_as_near_to_float32_as_transformers_bf16(run, tiny("qwen3_moe", dtype=torch.bfloat16), STEPS[:1], *settings)


@once
def test_recomputing_only_some_layers_and_not_the_logits(assert_parity, tiny, monkeypatch):
    """Which would fit is a matter of the driver's tests."""
    fit = Mock(side_effect=lambda memory: memory._use([Recomputation(1, logits=False)] * 2))
    monkeypatch.setattr(TrainerMemory, "fit", lambda memory: fit(memory))
    settings = "actor.recompute=auto", "actor.kernels=torch", *layout(pipeline=2)
    assert_parity(tiny("qwen3_moe", num_hidden_layers=4), "gspo", *settings)
    assert fit.called


def with_long_critiqued_solutions(documents):
    """FCP's responses outweigh the queries, so they get rows of their own."""
    rng, samples = random.Random(0), []
    for document in range(documents):
        query = rng.choices(range(VOCABULARY), k=6)
        for _ in range(4):
            ids = {"document": document, "response_ids": rng.choices(range(VOCABULARY), k=30)}
            samples.append({"term": "solver", "prompt_ids": query, "advantage": rng.gauss(0, 1), **ids})
            samples[-1]["sampler_logprobs"] = [-6.0] * 30
            samples.append({"term": "fcp", "prompt_ids": [*query, rng.randrange(VOCABULARY)], **ids})
    return samples


@once_natively
def test_fcp_in_rows_that_skip_the_earlier_passes(assert_parity, run, tiny):
    steps, sizes = [with_long_critiqued_solutions(2)] * 2, layout(expert=2, data=2)
    assert_parity(tiny("qwen3_moe"), "gspo", "objective.solver_kl=0.1", *sizes, steps=steps, kl=(0, 0.1))
    exact = "optimizer.lr=0", "objective.clip_low=0", "objective.clip_high=0"
    _, (metrics,) = run(tiny("qwen3_moe", dtype=torch.bfloat16), steps[:1], *BF16, *sizes, *exact)
    assert metrics["clipped"] == 0 < metrics["grad_norm"]


@once_natively
def test_overlapped_communication_with_an_embedding_that_two_stages_share(assert_parity, tiny):
    assert_parity(tiny("granitemoe"), "gspo", OVERLAP, *layout(pipeline=2, data=2), "actor.row_tokens=96")


@pytest.fixture(params=["auto", "torch"])
def production(request, tiny, simulated_gpu):
    """What a GPU recipe runs, on one rank: bf16, recomputation, 8 experts a token, and heads of 128.

    Of two prefixes of 1,000 tokens, the one with short branches gets a part of attention, and the other is copied.
    """
    if request.param == "torch" and not (GPUS or simulated_gpu):
        pytest.skip("on a CPU `auto` is torch's kernels")
    rng, samples = random.Random(0), []
    for document, (solutions, length) in enumerate([(5, 20), (2, 260)]):
        prompt = rng.choices(range(VOCABULARY), k=1000)
        for _ in range(solutions):
            ids = {"prompt_ids": prompt, "response_ids": rng.choices(range(VOCABULARY), k=length)}
            samples.append({"document": document, "term": "solver", "advantage": rng.gauss(0, 1), **ids})
    model = tiny("qwen3_moe", dtype=torch.bfloat16, head_dim=128, num_experts=32, num_experts_per_tok=8)
    return model, [samples], "actor.recompute=true", "actor.row_tokens=4096", f"actor.kernels={request.param}"


def test_the_production_path_is_as_near_to_float32_as_transformers_bf16_is(run, production):
    assert_as_near_to_float32_as_transformers_bf16(run, *production)


def test_the_production_path_repeats_its_logprobs_to_the_bit(run, production):
    """With clips of 0, any difference between the pass for the old log-probabilities and the update's would clip."""
    model, (samples,), *settings = production
    twice = [sample | {"document": document} for document in (0, 1) for sample in samples]
    exact = "optimizer.lr=0", "objective.algorithm=grpo", "objective.clip_low=0", "objective.clip_high=0"
    _, (metrics,) = run(model, [twice], *BF16, *settings, *exact)
    assert metrics["clipped"] == 0 < metrics["grad_norm"]


@pytest.mark.parametrize("name", ["tp2", "ep2"])
@once
def test_torchs_layers_on_a_gpu(assert_parity, tiny, name):
    assert_parity(tiny("qwen3_moe", num_experts_per_tok=6), "gspo", "actor.kernels=torch", *LAYOUTS[name])


@pytest.mark.parametrize("name", ["ep2", "tp2-ep2-pp2-recomputed"])
@once
def test_an_offloaded_optimizer(assert_parity, tiny, name):
    assert_parity(tiny("qwen3_moe"), "gspo", "optimizer.offload=true", *LAYOUTS[name])


@pytest.mark.parametrize("name", ["dp3", "tp2-ep2-pp2-recomputed"])
def test_bf16_clips_nothing_at_a_rate_of_zero(run, tiny, name):
    model = tiny("qwen3_moe", dtype=torch.bfloat16)
    _, metrics = run(model, STEPS, *BF16, *LAYOUTS[name], "optimizer.lr=0")
    assert [step["clipped"] for step in metrics] == [0, 0]
    assert all(step["grad_norm"] > 0 for step in metrics)


@once
def test_bf16_keeps_updates_that_are_smaller_than_its_rounding(run, tiny):
    """Near 1 bf16's spacing is 4e-3 or 8e-3, so without master weights no norm would ever move by steps of 1e-3."""
    model = tiny("qwen3", dtype=torch.bfloat16)
    trained, _ = run(model, STEPS[:1] * 8, "model.dtype=bfloat16")
    before, after = (stored_tensors(folder)["model.norm.weight"] for folder in (model, trained))
    assert (before != after)[before > 0.5].float().mean() > 0.5


@once
def test_a_sequence_that_spans_versions_is_corrected_token_by_token(assert_parity, tiny):
    """Its sampler's log-probabilities are those of the plain version's weights at the start and after step 1."""
    model, steps = tiny("qwen3_moe"), [[sample for sample in step if sample["term"] == "fcp"] for step in STEPS]
    weights = [load_model(model), trained_plainly(model, steps[:1], "gspo", *CLIPS["gspo"], 2, RATE, EPSILON)[0]]
    lagging = []
    for sample in STEPS[0]:
        versions = [0, *sorted(random.Random(len(lagging)).choices((0, 1), k=len(sample["response_ids"]) - 1))]
        with torch.no_grad():
            logprobs = [response_logprobs(own, sample["prompt_ids"], sample["response_ids"]) for own in weights]
        sampled = [float(logprobs[version][token]) for token, version in enumerate(versions)]
        lagging.append(sample | {"version": 0, "token_versions": versions, "sampler_logprobs": sampled})
    *_, last = assert_parity(model, "gspo", steps=[*steps, lagging], importance=True)
    assert last["staleness"] == 2 and last["logprob_gap"] > 0.01
    assert last["staleness/mean"] == pytest.approx(fmean(2 - v for own in lagging for v in own["token_versions"]))


@once
def test_samples_that_lag_get_importance_weights_unasked_and_others_do_not(assert_parity, tiny):
    first = [sample for sample in STEPS[0] if sample["term"] == "fcp"]
    for version, staleness in ((0, 1), (1, 0)):
        steps = [first, [sample | {"version": version} for sample in STEPS[1]]]
        metrics = assert_parity(tiny("qwen3_moe"), "gspo", steps=steps, importance=bool(staleness))
        assert [step["staleness"] for step in metrics] == [0, staleness]


@pytest.mark.parametrize(
    ("settings", "simulated_gpu"),
    [
        (layout(tensor=2, pipeline=2, expert=2), False),
        ([*layout(data=3), "actor.overlap_communication=true", "actor.row_tokens=64"], False),
        (["optimizer.offload=true"], not GPUS),
    ],
)
def test_self_distillation_against_a_slow_copy_beside_a_capped_kl(assert_parity, tiny, settings):
    objective = "terms=[constructor, solver, fcp, sdpo]", "slow_rate=0.3", "constructor_kl=5", "kl_cap=1e-3"
    settings = [*settings, *(f"objective.{setting}" for setting in objective), "selfplay.temperature=0.8"]
    options = {"slow_rate": 0.3, "kl": (5, 0), "kl_cap": 1e-3, "temperature": 0.8}
    assert_parity(tiny("qwen3_moe"), "grpo", *settings, steps=list(map(reference.as_sdpo, STEPS)), **options)


@once
@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_second_attempts_are_weighted_unasked_and_lie_outside_the_bands(assert_parity, tiny, algorithm):
    settings = "retry_weight=2", "reviewer_weight=0.5", "token_band=[0.7, 1.5]", "solver_kl=0.1"
    options = {"coefficients": {"retry": 2, "reviewer": 0.5}, "token_band": (0.7, 1.5), "kl": (0, 0.1)}
    steps = list(map(reference.with_retries_and_reviews, STEPS))
    settings = [*(f"objective.{setting}" for setting in settings), "selfplay.temperature=0.8"]
    for step in assert_parity(tiny("qwen3_moe"), algorithm, *settings, steps=steps, temperature=0.8, **options):
        assert step["trained/retry"] and step["trained/reviewer"] and step["masked"] > 0
