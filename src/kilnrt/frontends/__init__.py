"""Readers that turn a source model into the IR."""
