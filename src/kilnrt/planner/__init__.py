"""Chooses the program: partitions the graph, builds each plan, checks it and times it."""
