"""Quantisation: calibration, the rewrite of the graph, its checks, and training."""
