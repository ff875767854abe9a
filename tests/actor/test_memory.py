"""What a rank reads off its GPU. Only CUDA's answer about free memory is replaced."""

import pytest
import torch

from megatron_alive.actor.memory import SPARE_BYTES, ServersNeed, shortage_in

pytestmark = pytest.mark.gpu_path

GB = 10**9


def test_the_weights_stay_if_what_the_servers_took_in_any_turn_is_free(monkeypatch):
    need = ServersNeed()

    def free(size):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (size, 80 * GB))
        return need

    assert free(64 * GB + SPARE_BYTES).is_met(0.8) and not free(64 * GB).is_met(0.8)
    for before, after in [(62, 13), (50, 5)]:
        free(before * GB).start_turn()
        free(after * GB).end_turn()
        assert free(49 * GB + SPARE_BYTES).is_met(0.8) and not free(49 * GB + SPARE_BYTES - 1).is_met(0.8)


@pytest.mark.parametrize(
    "line",
    [
        "CUDA out of memory. Tried to allocate 2.00 GiB.",
        "Triton Error [CUDA]: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Cuda failure 2 'out of memory'",
    ],
)
def test_every_librarys_way_to_run_out_is_recognised(line):
    assert shortage_in(RuntimeError(f"ncclUnhandledCudaError\n{line}\nSee the docs.")) == line
    assert shortage_in(RuntimeError("CUDA error: an illegal memory access was encountered")) is None


def test_torchs_own_exception_is_a_shortage_whatever_it_says():
    assert shortage_in(torch.OutOfMemoryError()) == "OutOfMemoryError"
