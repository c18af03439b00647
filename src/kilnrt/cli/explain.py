"""`kilnrt explain`."""

import kilnrt
from kilnrt.cli import array_files, common
from kilnrt.cli.shapes import inputs


def explain(
    model: common.Model = None,
    onnx: common.Onnx = None,
    shapes: common.Shapes = None,
    min_shapes: common.MinShapes = None,
    opt_shapes: common.OptShapes = None,
    max_shapes: common.MaxShapes = None,
    data: common.Data = None,
    precision: common.Precision = None,
    torch_executed_ops: common.TorchOps = None,
    min_block_size: common.MinBlockSize = None,
    json: common.Json = False,
) -> None:
    """Show what TensorRT would take and why it refuses the rest. Builds nothing."""
    with common.results_only_on_stdout():
        report = kilnrt.explain(
            common.the_model(model, onnx),
            inputs(shapes, min_shapes, opt_shapes, max_shapes),
            data=array_files.batches(data),
            precision=precision,
            torch_executed_ops=common.listed(torch_executed_ops),
            min_block_size=min_block_size,
        )
    common.show(json, report.to_dict(), str(report))
