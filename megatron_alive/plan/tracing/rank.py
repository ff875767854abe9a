"""The traced rank: reads `trace_rank`'s arguments on its input, and writes a `Trace` on its output."""

import json
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_map_only

from megatron_alive.actor.messages import Update
from megatron_alive.actor.packing import Row, pack
from megatron_alive.actor.patches.cpu import Inert, adapt_megatron, claim_cuda, give_torch, torch_without_cuda
from megatron_alive.actor.torch_layers.fusion import Fused
from megatron_alive.config.gpus import find_card
from megatron_alive.objective.samples import Sample, WeightedSample
from megatron_alive.objective.terms import loss_terms
from megatron_alive.plan.gpus import DEFAULT_GPU
from megatron_alive.plan.recomputation import planned_recomputation
from megatron_alive.plan.run import PlannedRun
from megatron_alive.plan.trace import Trace
from megatron_alive.plan.tracing.costs import Costs
from megatron_alive.plan.tracing.device import ShapesOnlyGpu
from megatron_alive.plan.tracing.engine import trace_transformer_engine
from megatron_alive.plan.tracing.libraries import H100

# Megatron takes these where it finds them, but their compiled kernels need real memory. A trace with Transformer
# Engine's layers imports its Python again, over stand-ins.
UNTRACEABLE = ("transformer_engine", "apex", "amp_C", "fused_weight_gradient_mlp_cuda", "flashinfer")


def full_row(run: PlannedRun, tokens: int) -> Row:
    """Returns a row full of queries, each with its solutions, at the lengths of the middle of the plan's range."""
    actor, solutions = run.trainer.actor, run.workload.step.solutions
    query_length, solution_length = solutions.prefix_tokens, max(2, solutions.mean_tokens)
    term = loss_terms(actor.objective)["solver"]
    room = tokens - tokens % actor.parallel.tensor
    items: list[WeightedSample] = []
    while room:
        # Each sequence's ids are its number, so that the row branches only where a query ends.
        query = np.full(min(query_length, room), len(items), np.int32)
        room -= len(query)
        for _ in range(solutions.outputs // solutions.prefixes):
            solution = np.full(min(solution_length, room + 1), len(items), np.int32)
            room -= len(solution) - 1  # Its last token is no input.
            sample = Sample(0, "solver", query, solution, 1.0, np.zeros(len(solution), np.float32))
            items.append(WeightedSample(sample, term, 1.0))
            if not room:
                break
    ((row,),) = pack(items, tokens, ranks=1, multiple=actor.parallel.tensor, span=1)
    return row


def _simulate_gpu(gpu: ShapesOnlyGpu, routed_tokens: int) -> None:
    """Makes the libraries and our layers take their GPU branches, with tokens spread evenly over the experts."""
    from megatron.core.transformer.moe import token_dispatcher

    class Stream(Inert):
        """Stands in for a stream or an event. Waiting for either makes the host wait for the GPU."""

        def synchronize(self) -> None:
            gpu.synchronize()

        def record_event(self) -> "Stream":
            return self

    def even_counts(counts: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
        if not isinstance(counts, Tensor):
            return counts
        even = np.diff(np.arange(counts.numel() + 1) * routed_tokens // counts.numel()).reshape(counts.shape)
        return even if as_numpy else torch.from_numpy(even)

    def all_gather_object(everyone: list[Any], own: Any, group: Any = None) -> None:
        everyone[:] = [own] * len(everyone)

    dist.all_gather_object = all_gather_object  # type: ignore[assignment]
    streams = dict.fromkeys(("Stream", "Event", "current_stream"), Stream)
    overlay = torch_without_cuda(
        "meta",
        synchronize=gpu.synchronize,
        is_available=lambda: True,
        get_device_properties=lambda *_: H100,
        get_device_capability=lambda *_: (H100.major, H100.minor),
        **streams,
    )
    tensor = overlay.tensor
    # Megatron makes a tensor from a list of gradients' norms. torch reads each back, in a way that no mode sees.
    vars(overlay)["tensor"] = lambda data, **options: tensor(tree_map_only(Tensor, Tensor.item, data), **options)
    adapt_megatron(overlay)
    give_torch(overlay, "transformer_engine.")
    token_dispatcher.maybe_move_tensor_to_cpu = even_counts
    claim_cuda(lambda tensor: tensor.is_meta, "megatron.", "megatron_alive.", "transformer_engine.")
    torch.Tensor.pin_memory = lambda tensor: tensor  # type: ignore[method-assign, assignment, misc]


def _price_fused_functions(gpu: ShapesOnlyGpu) -> None:
    def run_compiled(fused: Fused[..., Any], *arguments: Any) -> Any:
        return gpu.run_fused(fused.function, fused.kernels, arguments)

    Fused.run_compiled = run_compiled  # type: ignore[method-assign, assignment]


def _price_triton_kernels(gpu: ShapesOnlyGpu) -> None:
    """A launch is charged with moving each of its tensors once. The Python round it allocates the results.

    Such kernels are flash-linear-attention's, and Megatron's SwiGLU for Transformer Engine's layers.
    """
    from triton.runtime.jit import KernelInterface

    def launch(*arguments: Any, **named: Any) -> None:
        tensors = {argument for argument in (*arguments, *named.values()) if isinstance(argument, Tensor)}
        gpu.launch_compiled(list(tensors), [])

    KernelInterface.__getitem__ = lambda _kernel, _grid: launch


def trace_rank(run: PlannedRun, stage: int, tokens: int, engine: Path | None) -> Trace:
    """Traces the first rank of a pipeline stage, through an update of as many rows as it has in flight at once.

    It has Transformer Engine's layers if `engine` is the folder with their Python, and Apex as the image does.
    """
    settings, architecture = run.trainer.actor, run.trainer.architecture
    # A user's own loss may read values, and there are none. It costs about as little as ours.
    settings = replace(settings, objective=settings.objective.model_copy(update={"loss": None}))
    parallel, gpu_name = settings.parallel, run.hardware.gpu or DEFAULT_GPU
    row = full_row(run, tokens)
    rows = parallel.pipeline - stage
    own_tokens = len(row.tokens) // parallel.tensor
    gpu = ShapesOnlyGpu(run.speeds, received_shape=(own_tokens, 1, architecture.hidden_size))
    flash_linear_attention = bool(architecture.features.delta_net) and settings.takes_flash_linear_attention(
        on_gpu=True
    )
    if not flash_linear_attention:  # Megatron would import it, which takes seconds.
        sys.modules["fla"] = None  # type: ignore[assignment]
    if engine:
        trace_transformer_engine(engine, gpu)
    # These import Megatron, which looks for Transformer Engine once.
    from megatron_alive.actor.kernels import Kernels
    from megatron_alive.actor.trainer import Trainer
    from megatron_alive.actor.worker import form_groups

    rank = stage * parallel.tensor * parallel.data
    dist.init_process_group("cpu:fake,meta:fake", rank=rank, world_size=parallel.processes, store=FakeStore())
    _simulate_gpu(gpu, own_tokens * architecture.active_experts)
    form_groups(parallel)
    _price_fused_functions(gpu)
    _price_triton_kernels(gpu)
    kernels = Kernels(
        transformer_engine=bool(engine),
        apex=bool(engine),
        flash_linear_attention=flash_linear_attention,
        compiled=settings.compiles(on_gpu=True),
        grouped_products=find_card(gpu_name).has_grouped_kernel,
    )
    row_costs, update_costs = Costs(), Costs()

    def charging(costs: Costs, work: Callable[..., object]) -> Callable[..., None]:
        """Returns `work`, wrapped so that what it does is added to `costs`."""

        def charged(*arguments: Any, **options: Any) -> None:
            before = gpu.costs
            gpu.costs = costs
            work(*arguments, **options)
            gpu.costs = before

        return charged

    with gpu:
        dtype = getattr(torch, settings.dtype)
        trainer = Trainer(
            settings, architecture, lambda own: gpu.hollow(own.shape, dtype), kernels, torch.device("meta")
        )
        trainer.set_recomputation(planned_recomputation(run)[stage])
        trainer.model.gather_weights()  # As after a step. The first row would otherwise be charged with it.
        vars(trainer)["run_rows"] = charging(row_costs, trainer.run_rows)
        if sum_gradients := trainer.gpt.config.finalize_model_grads_func:
            trainer.gpt.config.finalize_model_grads_func = charging(update_costs, sum_gradients)
        importance_weights = run.config.always_weighs_importance or run.placement.sharing.overlapped
        update = Update([row] * rows, rows * len(row.tokens), importance_weights, compared_rows=rows)
        step = charging(update_costs, trainer.step)
        step([update], settings.optimizer.lr)
    return Trace(
        gpu=gpu_name,
        kernels=f"{kernels}, {trainer.optimizer.name}",
        stage=stage,
        tokens=len(row.tokens),
        flops=round(row_costs.flops / rows),
        launches=round(row_costs.launches / rows),
        host_syncs=round(row_costs.host_syncs / rows),
        seconds=row_costs.seconds / rows,
        exchange_seconds=row_costs.exchange_seconds / rows,
        update_seconds=update_costs.seconds + update_costs.exchange_seconds,
        peak_bytes=gpu.peak_bytes,
        layers="transformer_engine" if engine else "torch",
    )


def main() -> None:
    sys.modules.update(dict.fromkeys(UNTRACEABLE))  # type: ignore[arg-type]
    with redirect_stdout(sys.stderr):
        trace = trace_rank(*pickle.load(sys.stdin.buffer))
    print(json.dumps(asdict(trace)), flush=True)
    os._exit(0)  # Freeing every tensor one by one takes seconds.


if __name__ == "__main__":
    main()
