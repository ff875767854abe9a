"""The handles by which a colocated server opens a rank's buffer. On a GPU, only CUDA's own two calls are replaced."""

import json
from types import SimpleNamespace

import pytest
import torch

from megatron_alive.actor.patches.cpu import Overlay, torch_without_cuda
from megatron_alive.rollout.vllm_plugin import shared_buffer

pytestmark = pytest.mark.gpu_path

# What CUDA gives for some memory: its handle, size and offset, and a counter and an event, with their handles.
SHARED = bytes(range(66)), 24, 512, b"/torch_1_2_0", 3, bytes(64), True


def test_on_a_cpu_both_ends_see_the_same_bytes():
    cpu = torch.device("cpu")
    buffer, handle = shared_buffer.create_buffer(24, cpu)
    opened = shared_buffer.open_buffer(json.loads(json.dumps(handle)), cpu)
    buffer.copy_(torch.arange(24))
    assert opened.tolist() == list(range(24))


@pytest.mark.parametrize("settings", ["", "expandable_segments:True,max_split_size_mb:64"])
def test_on_a_gpu_only_the_buffer_is_allocated_without_expandable_segments(monkeypatch, settings):
    read, write, during = torch._C._accelerator_getAllocatorSettings, torch._C._accelerator_setAllocatorSettings, []

    def empty(size, **_):
        during.append(dict(option.split(":") for option in read().split(",")))
        return torch.empty(size)

    monkeypatch.setattr(shared_buffer, "torch", Overlay(torch, empty=empty))
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: (5, *SHARED))
    before = read()
    write(settings)
    shared_buffer.create_buffer(24, torch.device("cuda", 5))
    after = read()
    write(before or "expandable_segments:False")
    assert during == [{"expandable_segments": "False"} | ({"max_split_size_mb": "64"} if settings else {})]
    assert after == settings


def test_on_a_gpu_the_handle_is_json_and_is_opened_under_the_servers_own_number_for_that_gpu(monkeypatch):
    opened_with, waited_for = [], []

    def new_shared_cuda(*arguments):
        opened_with.append(arguments)
        return buffer.untyped_storage()

    properties = {"get_device_properties": lambda _: SimpleNamespace(uuid="GPU-1"), "synchronize": waited_for.append}
    monkeypatch.setattr(shared_buffer, "torch", torch_without_cuda("cpu", **properties))
    monkeypatch.setattr(torch.UntypedStorage, "_share_cuda_", lambda _: (5, *SHARED))
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared_cuda", new_shared_cuda)
    monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: None)

    ranks_gpu, servers_gpu = torch.device("cuda", 5), torch.device("cuda", 1)
    buffer, handle = shared_buffer.create_buffer(24, ranks_gpu)
    opened = shared_buffer.open_buffer(json.loads(json.dumps(handle)), servers_gpu)
    buffer.copy_(torch.arange(24))
    shared_buffer.finish_copies(ranks_gpu)
    assert opened.tolist() == list(range(24))
    assert (opened_with, waited_for) == ([(1, *SHARED)], [ranks_gpu])
    assert shared_buffer.device_name(ranks_gpu) == "GPU-1"
