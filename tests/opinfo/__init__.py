"""Converters against PyTorch's OpInfo samples. docs/ops.md says how to run this and how to list an operator."""
