"""The old import path of the input types."""

# ruff: noqa: F401
from fuzzkern.inputs.base import InputType as Input
from fuzzkern.inputs.choice import ChoiceInput, choice
from fuzzkern.inputs.indices import IndexInput
from fuzzkern.inputs.size import SizeInput
from fuzzkern.inputs.tensor import TensorInput
