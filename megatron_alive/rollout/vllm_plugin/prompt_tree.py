"""A radix tree of the prompts that a server has seen lately. Its nodes are the forks: where prompts part, or end."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# The tree starts afresh after so many distinct prompts, which bounds its memory.
MAX_PROMPTS = 4096
# A template's words after its last field are no longer than this.
MAX_ENDING_TOKENS = 256


@dataclass(eq=False)
class Fork:
    prefix: NDArray[np.int32]
    children: dict[int, "Fork"] = field(default_factory=dict)  # by the token that follows the prefix
    computed_by: str = ""  # the request that last set out to compute the prefix
    cached: Any = None  # where the scheduler last saw it in the cache

    @property
    def length(self) -> int:
        return len(self.prefix)


class PromptTree:
    """It also foresees one kind of fork, since a recurrent state can be kept only while it is being computed.

    A task's reviews part from its solver's prompt within the template's last words, and arrive long after it. So where
    one prompt has parted from another shortly before its end, later prompts with that ending get a fork there at once.
    """

    def __init__(self) -> None:
        self._root = Fork(np.zeros(0, np.int32))
        self._prompts = 0
        self._endings: set[bytes] = set()
        self._recurring_endings: set[bytes] = set()

    def forks(self, prompt: NDArray[np.int32]) -> list[Fork]:
        """Returns the forks along a prompt, of which the last is its end. A new prompt is added first."""
        if self._prompts >= MAX_PROMPTS:
            self._root, self._prompts = Fork(self._root.prefix), 0
            self._endings, self._recurring_endings = self._recurring_endings, set()
        path, fork = [], self._root
        while fork.length < len(prompt):
            if int(prompt[fork.length]) not in fork.children:
                self._add_branch(fork, prompt)
            fork = self._follow(fork, prompt)
            path.append(fork)
        return path

    def _add_branch(self, parent: Fork, prompt: NDArray[np.int32]) -> None:
        self._prompts += 1
        branch = prompt[parent.length :].tobytes()
        endings = [ending for ending in self._endings if branch.endswith(ending) and ending != branch]
        self._recurring_endings.update(endings)
        foreseen = sorted(len(prompt) - len(ending) // prompt.itemsize for ending in endings)
        for length in [*foreseen, len(prompt)]:
            child = parent.children[int(prompt[parent.length])] = Fork(prompt[:length])
            parent = child

    def _follow(self, parent: Fork, prompt: NDArray[np.int32]) -> Fork:
        """Returns the prompt's next fork, and makes it if the prompt leaves the tree before the next one."""
        start = parent.length
        child = parent.children[int(prompt[start])]
        end = min(child.length, len(prompt))
        differences = np.flatnonzero(child.prefix[start:end] != prompt[start:end])
        shared = start + int(differences[0]) if len(differences) else end
        if shared == child.length:
            return child
        if not child.children and child.length - shared <= MAX_ENDING_TOKENS:
            self._endings.add(child.prefix[shared:].tobytes())
        fork = Fork(child.prefix[:shared], {int(child.prefix[shared]): child}, child.computed_by, child.cached)
        parent.children[int(prompt[start])] = fork
        return fork
