"""Measures where a model's time goes, before and after compiling, in the terms of its own layers."""
