"""What the ONNX and Paddle readers share: one graph, one evaluator, and the logic of the ops that both have."""
