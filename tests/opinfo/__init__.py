"""Converters against PyTorch's OpInfo samples. docs/ops.md says how to run this and how to list an operator."""

import os

# A pack's dims overflow sympy's default cache of 1000 entries.
os.environ.setdefault("SYMPY_CACHE_SIZE", "200000")
