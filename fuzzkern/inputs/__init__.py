"""The types of input that a harness can declare. Importing a type's module here registers it."""

from fuzzkern.inputs import (  # noqa: F401
    choice,
    derived,
    indices,
    lengths,
    lists,
    number,
    offsets,
    quantised,
    scales,
    size,
    tensor,
)
