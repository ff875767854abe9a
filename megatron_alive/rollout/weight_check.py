"""Judges whether a server holds the weights that it was sent.

A sync can succeed and leave some weights as they were, and one such expert hardly moves a log-probability. So before
a server's first sync its workers fill their parameters with NaN, or those from a disk would pass for ours. Afterwards
no NaN may be left, and each parameter's checksums over the workers must add up to those of the tensors that went to it.
The checksums ignore order, since kernels shuffle their weights. A wrong order shows in the log-probabilities' gap.

A layer in FP8 answers with its checksums from just before it was quantised, if it still holds what came of that.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

from megatron_alive.rollout.api import Body

Checksums = Mapping[str, int | None]  # by name; None for a tensor with NaN


def wrong_weights(sent: Checksums, reports: Sequence[Body]) -> list[str]:
    """Returns the names of the tensors that a server's workers do not hold, and of parameters that nothing wrote."""
    shards: dict[str, list[int | None]] = defaultdict(list)
    targets: dict[str, set[str]] = defaultdict(set)
    for report in reports:
        for parameter, checksum in report["checksums"].items():
            shards[parameter].append(checksum)
        for name, parameters in report["targets"].items():
            targets[name].update(parameters)
    fused: dict[frozenset[str], dict[str, int | None]] = defaultdict(dict)  # the tensors that share parameters
    for name, checksum in sent.items():
        fused[frozenset(targets[name])][name] = checksum

    is_comparable = all(report["is_comparable"] for report in reports)
    wrong: set[str] = set()
    for parameters, sources in fused.items():
        held = [checksum for parameter in parameters for checksum in shards.pop(parameter, [])]
        if None in sources.values():  # The trainer's own weights are broken, which its update will say.
            continue
        if None in held or (is_comparable and not _adds_up(sources, sum(filter(None, held)), len(reports))):
            wrong.update(sources)
    unwritten = [parameter for parameter, checksums in shards.items() if None in checksums]
    return [name for name in sent if name in wrong] + unwritten


def _adds_up(sources: Checksums, total: int, workers: int) -> bool:
    """Each kind of tensor may be split among the workers, or copied to some or all, as a norm or a lone KV head is."""
    kinds: dict[str, int] = defaultdict(int)
    for name, checksum in sources.items():
        kinds[re.sub(r"\.\d+\.", ".", name)] += checksum or 0
    with_copies = [[checksum * copies for copies in range(1, workers + 1)] for checksum in kinds.values()]
    return total in map(sum, product(*with_copies))
