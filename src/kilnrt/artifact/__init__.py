"""The `.kiln` file. Nothing here imports torch."""
