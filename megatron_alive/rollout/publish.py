"""The trainer's end of publishing: sends a stream of weights through vLLM's native update routes."""

import base64
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import Any
from uuid import uuid4

import httpx
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.cuda import nccl

from megatron_alive.checkpoint.table import Shape
from megatron_alive.checkpoint.tensors import buckets
from megatron_alive.errors import RunError
from megatron_alive.rollout.request import Destination
from megatron_alive.secret import authorization


class _Calls:
    """Calls a route on all servers at once. One that fails is left out from then on."""

    def __init__(self, destination: Destination, http: httpx.Client) -> None:
        self._destination, self._http = destination, http
        self.failures: dict[str, str] = {}

    def post(
        self, route: str, body: dict[str, Any] | Callable[[str], Any], meanwhile: Callable[[], Any] = lambda: None
    ) -> None:
        def call(url: str) -> None:
            try:
                response = self._http.post(url + route, json=body(url) if callable(body) else body)
                if response.is_error:
                    self.failures[url] = f"{route} answered {response.status_code}: {response.text[:500]}"
            except httpx.HTTPError as error:
                self.failures[url] = f"{route} got no answer ({type(error).__name__})"

        with ThreadPoolExecutor(len(self._destination.urls)) as pool:
            calls = pool.map(call, [url for url in self._destination.urls if url not in self.failures])
            if not self.failures:  # A collective would wait for the failed server for ever.
                meanwhile()
            list(calls)

    def world_size(self, url: str) -> int:
        return int(self._http.get(f"{url}/get_world_size").raise_for_status().json()["world_size"])


class Publisher:
    def __init__(self, expected: dict[str, Shape], device: torch.device) -> None:
        self._expected, self._device = expected, device
        self._joined: Destination | None = None
        self._communicator: Any = None

    def publish(self, tensors: Iterator[tuple[str, Tensor]], destination: Destination, version: str) -> dict[str, str]:
        """Returns why, for each server that did not take the weights."""
        with httpx.Client(headers=authorization(), timeout=destination.timeout, trust_env=False) as http:
            calls = _Calls(destination, http)
            if destination != self._joined:
                self._join(calls, destination)
            calls.post("/pause?mode=wait&clear_cache=true", {})  # Cached prefixes are the old weights'.
            calls.post("/start_weight_update", {})
            sent: dict[str, Shape] = {}
            for bucket in buckets(tensors, destination.bucket_bytes):
                sent |= {name: tuple(tensor.shape) for name, tensor in bucket.items()}
                if destination.transport == "files":
                    self._send_file(calls, bucket, destination)
                elif not calls.failures:
                    self._broadcast(calls, bucket)
            if wrong := [name for name, shape in self._expected.items() if sent.get(name) != shape]:
                raise RunError(f"The weight update is incomplete: it lacks {len(wrong)} tensors, such as {wrong[0]}.")
            if destination.transport == "nccl" and calls.failures:
                # One group carries the weights to all servers, so the others' updates are unfinished too.
                calls.failures = dict.fromkeys(destination.urls, "another server left the NCCL group") | calls.failures
            calls.post("/finish_weight_update", {"weight_version": version})
            calls.post("/resume", {})
        self._joined = None if calls.failures else destination
        return calls.failures

    def _join(self, calls: _Calls, destination: Destination) -> None:
        route = "/init_weight_transfer_engine"
        if destination.transport == "files":
            calls.post(route, {"init_info": {"names": list(self._expected)}})
            return
        # By unique id: it needs no vLLM in this environment, and vLLM's other rendezvous unpickles what it receives.
        *offsets, world = accumulate(map(calls.world_size, destination.urls), initial=1)
        unique_id = nccl.unique_id()
        group = {"world_size": world, "nccl_unique_id_b64": base64.b64encode(unique_id).decode(), "packed": False}

        def enter() -> None:
            self._communicator = nccl.init_rank(world, unique_id, 0)
            # Each of vLLM's workers opens with this very call.
            nccl.all_reduce([torch.zeros(1, device=self._device)], comms=[self._communicator])
            torch.cuda.synchronize()

        calls.post(
            route, lambda url: {"init_info": group | {"rank_offset": offsets[destination.urls.index(url)]}}, enter
        )

    def _send_file(self, calls: _Calls, bucket: dict[str, Tensor], destination: Destination) -> None:
        # A new name each time, or a network file system could serve the last bucket from its cache.
        path = destination.folder / f"bucket-{uuid4().hex}.safetensors"
        try:
            save_file(bucket, path)
            calls.post("/update_weights", {"update_info": {"path": str(path)}})
        finally:
            path.unlink(missing_ok=True)

    def _broadcast(self, calls: _Calls, bucket: dict[str, Tensor]) -> None:
        def send() -> None:
            for tensor in bucket.values():
                nccl.broadcast([tensor], root=0, comms=[self._communicator])
            torch.cuda.synchronize()

        listing = {
            "names": list(bucket),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
            "shapes": [list(tensor.shape) for tensor in bucket.values()],
        }
        calls.post("/update_weights", {"update_info": listing}, send)
