"""Runs the Python stages of stages.py on one model, in a process of its own, and prints a line of JSON for each."""

import json
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import stage_models
import torch
from meter import measured
from safetensors.torch import save_file

import kilnrt
from kilnrt.backends.base import Target
from kilnrt.backends.fused.kernels.tiles import Gpu
from kilnrt.backends.fused.lowering import Lowering
from kilnrt.backends.tensorrt import builder
from kilnrt.backends.tensorrt.network import Network
from kilnrt.backends.tensorrt.translate import translate
from kilnrt.core.errors import summary
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.frontends import source as sources
from kilnrt.frontends.capture import capture
from kilnrt.passes import optimize
from kilnrt.passes.selection import Selector
from kilnrt.planner.choose import verify_usual
from kilnrt.planner.plan import build_plan, split
from kilnrt.planner.reference import Reference
from kilnrt.runtime.tensorrt_library import find_library

_HOPPER = Gpu(90, 132, 232448)
_WRITERS = {"onnx": stage_models.write_onnx, "json": stage_models.write_paddle, "pt2": stage_models.write_pt2}


class Stages:
    """A stage first takes what it needs from earlier ones, which then run too, and only then starts its clock."""

    def __init__(self, shape, ops, folder, backends, report):
        torch.manual_seed(0)
        self.device, self.folder, self.report = kilnrt.Device.current(), folder, report
        with self.device.to_torch():
            self.model, self.x = stage_models.SHAPES[shape](ops)
        self.model.eval()
        self.example = self.x if torch.is_tensor(self.x) else torch.randn(2, 16, 16, device=self.device.to_torch())
        self.settings = {"precision": "fp16" if self.device.type == "gpu" else None, "backends": backends}
        self.target = Target(self.device, Options(), Events())

    def timed(self, stage, function, *args, **kwargs):
        with measured() as figures:
            result = function(*args, **kwargs)
        self.report({"stage": stage} | figures)
        return result

    def compiled(self, stage, **options):
        options = self.settings | {"cache": self.folder / "cache"} | options
        return self.timed(stage, kilnrt.compile, self.model, (self.x,), **options)

    def file(self, ending):
        if not (path := self.folder / f"model.{ending}").exists():
            _WRITERS[ending](self.model, self.x, path)
        return path

    def imported(self, stage, ending):
        path = self.file(ending)
        self.timed(stage, lambda: capture(sources.read(path, None, None)))

    @cached_property
    def capture(self):
        return self.timed("capture", lambda: (source := sources.read(self.model, (self.x,), None), capture(source)))

    @cached_property
    def passes(self):
        _, graph = self.capture
        self.timed("passes", optimize, graph, torch.float16, Selector(), Selector())
        return graph

    @cached_property
    def weights(self):
        graph = self.passes
        self.timed("weights", graph.weights.settle, graph.fx.nodes)
        return graph

    @cached_property
    def partition(self):
        graph = self.weights
        return self.timed("partition", lambda: {name: split(graph, name, Options()) for name in ("tensorrt", "fused")})

    def regions(self, backend):
        return [region for region in self.partition[backend].regions if region.backend == backend]

    @cached_property
    def translate(self):
        library, options = find_library(None), kilnrt.TensorRTOptions()

        def translated(region):
            _, raw = kept = builder.new_network(library)
            translate(Network(library, raw, region.graph, options, False), region, None)
            return len(kept)

        self.timed("translate", list, map(translated, self.regions("tensorrt")))

    @cached_property
    def build(self):
        settings = find_library(None), kilnrt.TensorRTOptions(), self.device, Events()
        self.timed("build", list, (builder.build_plan(region, *settings) for region in self.regions("tensorrt")))

    @cached_property
    def lower(self):
        def lowered(region):
            lowering = Lowering(region, _HOPPER)
            lowering.pack_constants(self.device.to_torch())
            return lowering.assemble({family: family.tiles[0] for family in lowering.families})

        self.timed("lower", list, map(lowered, self.regions("fused")))

    @cached_property
    def verify(self):
        source = sources.read(self.model, (self.x,), None)
        graph = capture(source)
        optimize(graph, None, Selector(), Selector())
        graph.weights.settle(graph.fx.nodes)
        executor = self.timed("eager", lambda: build_plan(split(graph, "eager", Options()), self.target).executor)
        reference = Reference(source, graph, self.device.to_torch())
        self.timed("verify", lambda: verify_usual(executor, reference.collect(lambda: executor), self.device))

    @cached_property
    def onnx(self):
        self.imported("onnx", "onnx")

    @cached_property
    def paddle(self):
        self.imported("paddle", "json")

    @cached_property
    def pt2(self):
        self.imported("pt2", "pt2")

    @cached_property
    def calibrate(self):
        data = [(torch.randn_like(self.example),) for _ in range(4)]
        self.compiled("calibrate", precision="int8", data=data, backends=["eager"], cache=False)

    @cached_property
    def compile(self):
        return self.compiled("compile")

    @cached_property
    def cached(self):
        _ = self.compile
        self.compiled("cached")

    @cached_property
    def refit(self):
        fast = self.compile
        self.timed("refit", fast.refit, {name: tensor * 0.9 for name, tensor in self.model.state_dict().items()})

    @cached_property
    def profile(self):
        self.timed("profile", self.compile.profile, self.example)

    @cached_property
    def save(self):
        self.timed("save", self.compile.save, path := self.folder / "model.kiln")
        return path

    @cached_property
    def load(self):
        self.timed("load", kilnrt.load, self.save)

    @cached_property
    def files(self):
        """What the commands read."""
        self.file("onnx")
        np.savez(self.folder / "batch.npz", x=self.example.cpu().numpy())
        save_file(self.model.state_dict(), self.folder / "weights.safetensors")


def run(shape, ops, folder, backends, names, report):
    folder.mkdir(exist_ok=True)
    stages = Stages(shape, ops, folder, backends, report)
    for name in names:
        try:
            getattr(stages, "verify" if name == "eager" else name)
        except Exception as error:
            report({"stage": name, "error": summary(error)})


if __name__ == "__main__":
    shape, ops, folder, backends, names = json.loads(sys.argv[1])
    torch.set_grad_enabled(False)
    run(shape, 10, Path(folder, "warm-up"), backends, names, lambda _: None)  # Imports, and the libraries' own caches.
    run(shape, ops, Path(folder), backends, names, lambda figures: print(json.dumps(figures), flush=True))
