"""The compiled model that users hold, and its way to and from a file."""
