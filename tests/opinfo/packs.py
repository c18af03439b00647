"""Many samples as one model and one engine. A pack is split only when it fails."""

import time
from collections import Counter
from dataclasses import replace

import torch
from torch import fx, nn

import kilnrt
from kilnrt.backends.base import Target
from kilnrt.backends.tensorrt import TensorRTBackend
from kilnrt.backends.tensorrt.builder import build_plan
from kilnrt.compiled.compiling import prepare
from kilnrt.core import sizes
from kilnrt.core.errors import CaptureError, summary
from kilnrt.core.events import Events
from kilnrt.core.options import Options
from kilnrt.ir.nodes import ancestors, is_computed, is_weight, op_name, producer
from kilnrt.ir.region import Region
from kilnrt.planner.plan import split
from opinfo.compare import difference
from opinfo.lists import Outcome
from opinfo.samples import OPERATORS
from opinfo.samples import cases as cases_of

OPTIONS = Options(require_full_compilation=True)
_NO_ENGINE = ("untraced", "refused", "folded")
_SECOND_CHANCES = 4


class Pack(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.eval()
        spans, untraced = {}, {}
        for number, case in enumerate(cases):
            for position, weight in enumerate(case.feeds[0][case.input_count :]):
                self.register_buffer(f"weight_{number}_{position}", weight.clone())
        self.notes = lambda: (cases, spans, untraced)  # Export restores attributes, but not a closure.

    def forward(self, inputs):
        cases, spans, untraced = self.notes()
        results = []
        for number, (case, given) in enumerate(zip(cases, inputs, strict=True)):
            weights = [getattr(self, f"weight_{number}_{n}") for n in range(len(case.feeds[0]) - len(given))]
            try:
                own = case.call([*given, *weights])
            except Exception as error:
                untraced[case] = summary(error)
            else:
                spans[case] = slice(len(results), len(results) + len(own))
                results += own
        return results


class Checker:
    """Gathers `outcomes`, and the `seconds` that each stage took. Without a GPU it only builds."""

    def __init__(self, device):
        self.device, self.backend = kilnrt.Device(device), TensorRTBackend(OPTIONS.tensorrt)
        self.outcomes, self.seconds = [], Counter()

    def serve(self, requests):
        """An operator whose first FP32 sample reaches no engine gets a few more."""
        self.check([case for request in requests for case in cases_of(request)])
        reached = {outcome.operator for outcome in self.outcomes if outcome.kind not in _NO_ENGINE}
        again = [r for r in requests if r.operator not in reached and r.start == 0 and r.variant == "float32"]
        self.check([case for r in again for case in cases_of(replace(r, start=1, stop=1 + _SECOND_CHANCES))])
        unknown = [r for r in requests if r.operator not in OPERATORS]
        self.outcomes += [Outcome(r.operator, r.variant, "", "untraced", "this torch lacks it") for r in unknown]

    def check(self, cases):
        for case in cases:
            if not all(torch.is_tensor(result) for result in case.wanted[0]):
                self._note(case, "refused", "it returns no tensor")
        if cases := [case for case in cases if all(map(torch.is_tensor, case.wanted[0]))]:
            self._halving(self._capture, cases, "refused")

    def load(self, region):
        """A function from the region's inputs and the dims' sizes to its results, if it can run here."""
        if self.device.type == "cpu":
            build_plan(region, self.backend.library, OPTIONS.tensorrt, self.device, Events())
            return None
        step = self.backend.build(region, Target(self.device, OPTIONS, events := Events()))
        self.seconds.update({f"of which {stage}": seconds for stage, seconds in events.stage_seconds.items()})
        return lambda inputs, point: [y.cpu() for y in step.run([x.to(self.device.to_torch()) for x in inputs], point)]

    def _halving(self, work, cases, kind):
        count = len(self.outcomes)
        try:
            work(cases)
        except Exception as error:
            if self.device.type != "cpu":
                torch.cuda.synchronize()  # After a fault on the GPU this raises, and the worker is replaced.
            del self.outcomes[count:]
            if len(cases) == 1:
                is_ours = not isinstance(error, CaptureError)
                self._note(cases[0], "failed" if is_ours else kind, " ".join(str(error).split())[:500] or repr(error))
            else:
                self._halving(work, cases[: len(cases) // 2], kind)
                self._halving(work, cases[len(cases) // 2 :], kind)

    def _capture(self, cases):
        start, pack = time.process_time(), Pack(cases)
        described = [_described(number, case) for number, case in enumerate(cases)]
        graph = prepare(pack, (described,), None, "cpu", OPTIONS, Events()).graph
        captured = time.process_time()
        parts = split(graph, "tensorrt", OPTIONS)
        self.seconds.update(capture=captured - start, partition=time.process_time() - captured)
        graph, (_, spans, untraced) = parts.graph, pack.notes()
        taken = {node for region in parts.regions if region.backend == "tensorrt" for node in region.nodes}
        points, results, whole = [_point(graph, feed) for feed in (0, -1)], graph.outputs, {}
        for number, case in enumerate(cases):
            outputs = results[spans[case]] if case in spans else []
            nodes = list(filter(is_computed, ancestors(item for item in outputs if isinstance(item, fx.Node))))
            if case in untraced:
                self._note(case, "untraced", untraced[case])
            elif not _holds(graph.signature.conditions, number, points[-1]):
                self._note(case, "untraced", "torch.export fixes its sizes")
            elif left := [node for node in nodes if node not in taken]:
                reason = self.backend.refusal(graph, left[0]) or "it needs the host"
                self._note(case, "refused", f"{op_name(producer(left[0]))}: {reason}")
            elif not nodes:
                self._note(case, "folded")
            else:
                whole[case] = nodes, outputs
        if whole:
            self._halving(lambda some: self._run(graph, cases, {c: whole[c] for c in some}, points), [*whole], "failed")

    def _run(self, graph, everyone, whole, points):
        nodes = sorted({node for own, _ in whole.values() for node in own})
        outputs = list(dict.fromkeys(item for _, own in whole.values() for item in own if is_computed(item)))
        region, start = Region(graph, "tensorrt", nodes, outputs), time.process_time()
        try:
            run = self.load(region)
        finally:
            self.seconds.update(engine=time.process_time() - start)
        wrong = {}
        for feed in range(max(len(case.feeds) for case in whole) if run else 0):
            given = [x for case in everyone for x in case.feeds[-feed][: case.input_count]]
            values = dict(zip(graph.inputs, given, strict=False))
            results = run([values[node] for node in region.inputs], tuple(points[-feed].values()))
            values |= dict(zip(outputs, results, strict=True))
            for case, (_, own) in whole.items():
                found = [graph.weights.host(node.target) if is_weight(node) else values[node] for node in own]
                if differs := difference(case, case.feeds[-feed], found, case.wanted[-feed]):
                    wrong.setdefault(case, f"at the smaller sizes, {differs}" if feed else differs)
        for case in whole:
            self._note(case, "wrong" if case in wrong else "matched" if run else "built", wrong.get(case, ""))

    def _note(self, case, kind, detail=""):
        name, variant = case.request.operator, case.request.variant
        self.outcomes.append(Outcome(name, variant, str(case), kind, detail, OPERATORS[name].name))


def _described(number, case):
    def size(whole, smaller):
        return whole if whole == smaller else kilnrt.Dim(f"case{number}_{whole}", min=smaller, opt=whole, max=whole)

    pairs = list(zip(case.feeds[0], case.feeds[-1], strict=True))[: case.input_count]
    return [kilnrt.Input(tuple(map(size, whole.shape, smaller.shape)), whole.dtype) for whole, smaller in pairs]


def _point(graph, feed):
    return {dim.name: dim.min if feed else dim.max for dim in graph.signature.dims}


def _holds(conditions, number, point):
    own = [c for c in conditions if any(name.startswith(f"case{number}_") for name in sizes.dims_in(c))]
    return all(sizes.evaluate(condition, point) for condition in own)
