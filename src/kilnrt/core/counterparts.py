"""What kilnrt has for the keywords of Torch-TensorRT and of Paddle's converter. docs/migration.md lists them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping

from kilnrt.core.errors import KilnError

_LEAVE_OUT = "Leave it out: "
COMPILE = {
    "ir use_python_runtime use_fast_partitioner": _LEAVE_OUT + "kilnrt has one path for every model.",
    "arg_inputs": "Use inputs=.",
    "kwarg_inputs": "Use kwargs=.",
    "dynamic_shapes": "Use kilnrt.Input with a kilnrt.Dim for each size that varies.",
    "enabled_precisions precision_mode enable_autocast autocast_low_precision_type": 'Use precision=, as in "fp16".',
    "use_explicit_typing truncate_double truncate_long_and_double": _LEAVE_OUT + "inputs and results keep their types.",
    "autocast_excluded_ops autocast_excluded_nodes ops_run_float": "Use fp32_ops=.",
    "calibrator autocast_calibration_dataloader": "Use data=.",
    "disable_tf32": "kilnrt follows torch: set torch.backends.cudnn.allow_tf32 = False.",
    "torch_executed_modules disable_ops": "Use torch_executed_ops=, which takes ops and the paths of modules.",
    "min_subgraph_size": "Use min_block_size=.",
    "disable_passes": "Use disabled_passes=.",
    "pass_through_build_failures": 'Use backends=["tensorrt"] with repair=False.',
    "workspace_size": "Use tensorrt=kilnrt.TensorRTOptions(workspace=...).",
    "optimization_level": "Use tensorrt=kilnrt.TensorRTOptions(optimization_level=...).",
    "use_fp32_acc": "Use tensorrt=kilnrt.TensorRTOptions(fp32_accumulation=True).",
    "timing_cache_path": "Use tensorrt=kilnrt.TensorRTOptions(timing_cache=...).",
    "cache_built_engines reuse_cached_engines engine_cache_dir": "Use cache=, which takes True, False or a folder.",
    "immutable_weights refit_params_path": "Use refittable=True, and then refit() of the result.",
    "use_cuda_graph": "Use cuda_graphs=, which is on by default.",
    "save_model_dir": "Use save() of the result.",
    "dryrun": "Use kilnrt.explain.",
    "debug": "Print the result's report, or pass on_event=print.",
    "version_compatible hardware_compatible": _LEAVE_OUT + "a .kiln file is rebuilt where its engines do not fit.",
}
INPUT = {
    "min_input_shape": "Use min_shape=.",
    "optim_input_shape": "Use opt_shape=.",
    "max_input_shape": "Use max_shape=.",
    "input_data_type": "Use dtype=.",
    "input_range tensor_domain": "Use values=.",
    "torch_tensor": "Use example=.",
    "warmup_data": "Give the batches to kilnrt.compile as data=.",
    "name": "Give the inputs as a dict, by name.",
    "shared_dims": "Put one kilnrt.Dim in the shape of each input.",
    "format": _LEAVE_OUT + "a call may have any strides.",
}


def advice_for(name: str, counterparts: Mapping[str, str]) -> str | None:
    return next((advice for names, advice in counterparts.items() if name in names.split()), None)


def refuse_unknown(given: Iterable[str], known: Collection[str], counterparts: Mapping[str, str]) -> None:
    """One error for all of them, so that a ported call is mended in one go."""

    def advice(name: str) -> str:
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
        guess = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(known)}."
        return advice_for(name, counterparts) or guess

    if lines := [f"There is no option {name!r}. {advice(name)}" for name in given if name not in known]:
        raise KilnError("\n".join(lines))
