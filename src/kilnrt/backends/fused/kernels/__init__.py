"""Kernel templates. Each writes Triton source around the loads and arithmetic that `values` generates."""
