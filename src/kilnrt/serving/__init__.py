"""A `.kiln` file behind Ray Data, Ray Serve or Triton Inference Server."""

from kilnrt.serving.predictor import Predictor
from kilnrt.serving.ray_serve import deployment
from kilnrt.serving.triton import export_triton

__all__ = ["Predictor", "deployment", "export_triton"]
