"""Paddle models: PIR and legacy files, which need no Paddle, and live layers."""

from kilnrt.frontends.paddle.files import read as read
from kilnrt.frontends.paddle.layer import read_layer as read_layer
from kilnrt.frontends.paddle.locate import claims as claims
from kilnrt.frontends.paddle.ops import OPS as OPS
from kilnrt.frontends.paddle.runtime import run_step as run_step

paddle_op = OPS.register
