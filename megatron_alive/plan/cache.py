"""What a server caches of a sequence on each of its GPUs, as vLLM allocates it."""

import math
from dataclasses import dataclass
from functools import cache

from megatron_alive.models.architecture import Architecture
from megatron_alive.models.features import DeltaNet

BLOCK_TOKENS = 16
# A delta net's kernels take so many tokens at once. Beside one, a block holds whole chunks.
CHUNK_TOKENS = 64
STATE_ELEMENT_BYTES = 4  # float32, whatever the model's dtype
# A sequence holds its present state, and that at the end of its last whole block.
HELD_STATES = 2


@dataclass(frozen=True)
class CacheLayout:
    """Sizes are in bytes, for all the layers of a kind together."""

    block_tokens: int  # the unit in which the cache is allocated
    full_token: int  # one token's keys and values in the layers of full attention
    window_token: int
    window: int
    state: int  # each delta net's takes a whole block

    def in_whole_blocks(self, prefix: int) -> int:
        """Returns how much of a common prefix is held only once. Each sequence has its own copy of the rest."""
        return prefix - prefix % self.block_tokens

    def held(self, tokens: float, shared_tokens: int = 0) -> int:
        """Returns what a sequence of this length holds while it is decoded, besides the blocks that it shares."""
        own = self._in_blocks(tokens - shared_tokens)
        in_window = min(own, self._in_blocks(self.window) + self.block_tokens)  # It begins within a block.
        return own * self.full_token + in_window * self.window_token + HELD_STATES * self.state

    def held_as_prompt(self, tokens: int) -> int:
        """Returns what a prompt takes if it is computed at once. Windows then hold it all, and a state is set aside."""
        return self._in_blocks(tokens) * (self.full_token + self.window_token) + (HELD_STATES + 1) * self.state

    def moved(self, tokens: float) -> float:
        """Returns what is read and written to decode one more token of a sequence."""
        return tokens * self.full_token + min(tokens, self.window) * self.window_token + 2 * self.state

    def _in_blocks(self, tokens: float) -> int:
        return math.ceil(tokens / self.block_tokens) * self.block_tokens


@cache
def cache_layout(architecture: Architecture, tensor: int, dtype_bytes: int) -> CacheLayout:
    features = architecture.features
    if latent := features.latent:  # Every GPU caches the whole latent vector.
        token = dtype_bytes * (latent.key_value_rank + latent.rotary_size)
    else:
        token = dtype_bytes * 2 * max(1, architecture.kv_heads // tensor) * architecture.head_size
    block_tokens = BLOCK_TOKENS
    if net := features.delta_net:  # All layers have blocks of one size, and a block must hold a state.
        block_tokens = math.ceil(_state_bytes(net, dtype_bytes) / tensor / (CHUNK_TOKENS * token)) * CHUNK_TOKENS
    return CacheLayout(
        block_tokens=block_tokens,
        full_token=architecture.count_layers("full") * token,
        window_token=architecture.count_layers("window") * token,
        window=features.window or 0,
        state=architecture.count_layers("delta_net") * block_tokens * token,
    )


def _state_bytes(net: DeltaNet, dtype_bytes: int) -> int:
    """Returns the size of one layer's state, with the convolution's last inputs."""
    history = (net.taps - 1) * (2 * net.key_width + net.value_width)
    return net.key_size * net.value_width * STATE_ELEMENT_BYTES + history * dtype_bytes
