#!/usr/bin/env bash
# What one call of trtexec does for an ONNX classifier with a varying batch, whose input is named "input".
#
#     examples/from_trtexec.sh model.onnx
set -euo pipefail

kilnrt build --onnx="$1" --fp16 --memPoolSize=workspace:1G --saveEngine=model.engine -o model.kiln \
  --minShapes=input:1x3x224x224 --optShapes=input:4x3x224x224 --maxShapes=input:8x3x224x224
kilnrt bench model.kiln --shapes=input:5x3x224x224 --duration=1
