"""What other code must know of a setting beyond its type. The schema puts these on its fields."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, TypeVar


class Trait(Enum):
    # It may differ when a run resumes: it does not change what is learned, or a fingerprint stands in for it.
    FREE = auto()

    # It is a path. That of a model or of data may be a name on the hub instead.
    FOLDER = auto()
    MODEL = auto()
    DATA = auto()

    # It may hold a secret by mistake, so no message repeats a wrong value.
    ADDRESS = auto()
    KEY_VARIABLE = auto()
    PASSED_ON = auto()  # to another program, which takes secrets under names of its own


@dataclass(frozen=True)
class Function:
    """Marks a setting that may name a function of the user's, as FILE:FUNCTION."""

    arguments: tuple[str, ...]  # with which it is called
    built_in: tuple[str, ...] = ()  # the other values that the setting takes


T = TypeVar("T")
Free = Annotated[T, Trait.FREE]
