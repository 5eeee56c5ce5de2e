"""The types of input that a harness can declare. Importing a type's module here registers it."""

from fuzzkern.inputs import choice, derived, indices, lengths, number, offsets, size, tensor  # noqa: F401
