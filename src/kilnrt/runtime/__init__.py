"""Runs a compiled program. Nothing here imports torch: tensors are handled through `Arrays`."""
