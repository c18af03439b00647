"""`precision="auto"`. A clock that follows the graph stands in for the GPU's, so no test depends on a real time."""

import json
import math
import re

import numpy as np
import pytest
import torch
from digits import accuracy, classifier, loader, top1
from support import Function, mlp, relative_error
from torch import nn
from typer.testing import CliRunner

import kilnrt
from kilnrt import Calibration, Dim, Input, KilnError, qat
from kilnrt.cli import app
from kilnrt.quant import ranking, trials
from kilnrt.quant.loss import standard_error
from kilnrt.reports.report import PlanReport

HOPPER = {"fp32": 8, "bf16": 2, "fp16": 2, "fp8": 1, "int8": 1}


@pytest.fixture
def costs(monkeypatch):
    """What a multiplication takes, by precision or by (op, precision)."""
    table = dict(HOPPER)

    def cost(node):
        op, precision = node.target.overloadpacket.__name__, trials.precision_of(node)
        return ranking.work_of(node) * table.get((op, precision), table[precision])

    def latencies(_, *plans):
        return [1e-9 + 1e-6 * sum(map(cost, trials.products(plan.partition.graph))) for plan in plans]

    monkeypatch.setattr(trials.Trials, "_latencies", latencies)
    return table


def auto(model, inputs=None, **options):
    return kilnrt.compile(model, inputs, **({"precision": "auto", "device": "cpu", "cache": False} | options))


def batches(count=8, shape=(64, 32)):
    return [torch.randn(shape) for _ in range(count)]


def stack(layers=4, width=32):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers))).eval()


def precisions(fast):
    return [row.precision for row in fast.report.layers]


def outcomes(fast):
    return [row.outcome for row in fast.report.candidates]


class Branches(nn.Module):
    """Each branch adds its gain's share of the error."""

    def __init__(self, *gains):
        super().__init__()
        self.gains, self.layers = gains, stack(len(gains))

    def forward(self, x):
        return sum(
            gain * layer(x.roll(n, 1)) for n, (gain, layer) in enumerate(zip(self.gains, self.layers, strict=True))
        )


def test_a_tighter_tolerance_lowers_fewer_layers_and_the_least_sensitive_first(costs):
    model, data, unseen = Branches(1, 0.03, 1, 0.1).eval(), batches(), torch.randn(64, 32)
    for tolerance, wanted in (
        (0.05, ["int8"] * 4),
        (0.003, ["fp16", "int8", "fp16", "int8"]),
        (1e-4, ["fp32", "fp16", "fp32", "fp16"]),
        (1e-7, ["fp32"] * 4),
    ):
        fast = auto(model, data=data, tolerance=tolerance)
        assert precisions(fast) == wanted, fast.report
        assert relative_error(fast(unseen), model(unseen)) <= tolerance and fast(unseen).dtype == torch.float32


def test_the_report_gives_each_layers_precision_and_why(costs):
    model = Function(lambda a, b, c, x: c(b(a(x))), a=Branches(1, 0.03), b=nn.Linear(32, 32), c=nn.Linear(32, 32))
    report = auto(model, data=batches(), tolerance=0.003, fp32_ops="c").report
    assert report.precision == "auto (2 fp16, 1 int8, 1 fp32)"
    assert [(row.layer, row.precision, row.reason) for row in report.layers] == [
        ("a.layers.0", "fp16", "lowering it could take the loss over the tolerance"),
        ("a.layers.1", "int8", "it is faster, and within the tolerance"),
        ("b", "fp16", "lowering it could take the loss over the tolerance"),
        ("c", "fp32", "fp32_ops names it"),
    ]
    assert report.layers[0].error > 10 * report.layers[1].error
    assert re.search(r"a\.layers\.1 +int8 +\d\.\de-04 +it is faster", str(report))
    assert json.loads(json.dumps(report.to_dict()))["layers"][3]["precision"] == "fp32"
    assert "On 384 held-out samples" in report.notes[-1]


def test_each_layer_gets_the_format_that_suits_its_input(costs):
    model = Function(lambda a, b, x: torch.cat([a(x), b((x * 2).exp().clamp(max=3000)).tanh()]), a=stack(1), b=stack(1))
    assert precisions(auto(model, data=batches(), tolerance=0.1, calibration="max")) == ["int8", "fp8"]


def test_the_coarser_format_is_kept_if_it_is_faster_and_fits(costs):
    model, data, costs["int8"] = stack(), batches(), 1.5
    assert precisions(auto(model, data=data, tolerance=0.2)) == ["fp8"] * 4
    assert precisions(auto(model, data=data, tolerance=0.04)) == ["int8"] * 4


class TestQuantisedButSlower:
    @staticmethod
    def model():
        convolutions = [nn.Conv1d(16, 16, 3, padding=1) for _ in range(3)]
        return nn.Sequential(*convolutions, nn.Linear(32, 32)).eval(), batches(shape=(8, 16, 32))

    def test_auto_keeps_eight_bits_only_where_they_are_faster(self, costs):
        (model, data), costs["convolution", "int8"], costs["convolution", "fp8"] = self.model(), 3, 3
        fast = auto(model, data=data)
        assert precisions(fast) == ["fp16"] * 3 + ["int8"]
        assert fast.report.layers[0].reason == "it is no faster in 8 bits"

    def test_auto_is_never_slower_than_fp16(self, costs):
        (model, data), costs["int8"], costs["fp8"] = self.model(), 1.99, 3
        fast = auto(model, data=data)
        assert precisions(fast) == ["fp16"] * 4 and outcomes(fast) == ["chosen", "slower", "slower", "slower"]
        assert torch.equal(fast(data[0]), kilnrt.compile(model, (data[0],), precision="fp16", device="cpu")(data[0]))

    def test_nor_than_the_models_own_precision(self, costs):
        (model, data), costs["fp32"] = self.model(), 0.5
        assert precisions(auto(model, data=data)) == ["fp32"] * 4

    @pytest.mark.parametrize(("cost", "words"), [(24, "slower than .* 3.00 times as long"), (2, "4.00 times as fast")])
    def test_a_forced_format_reports_its_loss_of_speed(self, costs, cost, words):
        (model, data), costs["int8"] = self.model(), cost
        fast = auto(model, data=data, precision="int8")
        assert precisions(fast) == ["int8"] * 4 and any(re.search(words, note) for note in fast.report.notes)

    @pytest.mark.gpu
    def test_on_a_gpu_the_chosen_program_is_timed_against_fp16(self):
        model, data = self.model()
        settings = {"data": data, "device": "cuda", "backends": ["tensorrt", "eager"]}
        fast, forced = auto(model, **settings), auto(model, precision="int8", **settings)
        assert [report.candidates[n].name for n, report in enumerate((fast.report, forced.report))] == ["4 fp16"] * 2
        assert all(row.latency_ms for report in (fast.report, forced.report) for row in report.candidates)
        assert relative_error(fast(data[1]), model(data[1])) < 0.05


def test_a_layer_with_next_to_no_work_is_left_alone(costs):
    model = Function(lambda a, b, x: b(a(x)[:1]), a=stack(3), b=stack(1))
    fast = auto(model, data=batches())
    assert precisions(fast) == ["int8"] * 3 + ["fp16"] and "too little of the work" in fast.report.layers[3].reason


def spoil_eight_bits(monkeypatch, spoil):
    """Changes the real programs, and not the simulation."""

    def choose(planner, started):
        plan = original(planner, started)
        if count := sum("8" in trials.precision_of(node) for node in trials.products(plan.partition.graph)):
            run = plan.executor.run
            plan.executor.run = spoil(run, count)
        return plan

    original = trials.Planner.choose
    monkeypatch.setattr(trials.Planner, "choose", choose)


def test_it_backs_off_where_the_real_program_loses_more_than_the_simulation(costs, monkeypatch):
    spoil_eight_bits(monkeypatch, lambda run, count: lambda *given: [y * (1 + 0.02 * count) for y in run(*given)])
    model, data = stack(), batches()
    fast = auto(model, data=data)
    assert outcomes(fast)[:4] == ["slower", "too lossy", "too lossy", "chosen"] and precisions(fast).count("int8") == 2
    assert 0.04 < relative_error(fast(data[1]), model(data[1])) < 0.05


def test_eight_bits_that_do_not_build_cost_only_their_candidate(costs, monkeypatch):
    def fail(*_):
        raise kilnrt.core.errors.BuildError("no kernel")

    spoil_eight_bits(monkeypatch, fail)
    fast = auto(stack(), data=batches())
    assert precisions(fast) == ["fp16"] * 4 and fast.report.candidates[1].reason == "no kernel"


@pytest.mark.parametrize(("ratio", "engine_ms", "is_built"), [(3, 1, False), (1.1, 1.5, False), (0.6, 1.5, True)])
def test_tensorrt_gets_eight_bits_only_if_one_layer_shows_that_it_could_win(
    costs, monkeypatch, ratio, engine_ms, is_built
):
    def options(narrow, graph, added):
        narrow._base.report.plans = [PlanReport("fused", latency_ms=1), PlanReport("tensorrt", latency_ms=engine_ms)]
        verdicts.append(narrow._engine_could_win(graph, added))

    verdicts = []
    monkeypatch.setattr(trials.Trials, "tensorrt_ratio", lambda *_: ratio)
    monkeypatch.setattr("kilnrt.quant.eight_bits.EightBits._options", options)
    notes = auto(stack(), data=batches()).report.notes
    assert verdicts == [is_built] and is_built != any("TensorRT cannot win" in note for note in notes)


def test_a_spent_time_budget_ends_at_fp16(costs):
    fast = auto(stack(), data=batches(), time_budget=0)
    assert outcomes(fast) == ["chosen"] and fast.report.layers[0].reason == "time_budget was spent"


class TestMetric:
    def test_digits_keep_their_accuracy_on_unseen_data(self, costs):
        model, inputs = classifier(), [Input((Dim("batch", max=1500, opt=100), 1, 28, 28))]
        fast = auto(model, inputs, data=loader("validation"), metric=top1, tolerance=0.01)
        assert {"int8", "fp8"} & set(precisions(fast)) and accuracy(fast) >= accuracy(model) - 0.01

    def test_the_standard_error_is_that_of_the_mean(self):
        means = torch.randn(9).tolist()
        assert standard_error(means, [32] * 9) == pytest.approx(np.std(means, ddof=1) / 3)

    @pytest.mark.parametrize(("spread", "precision"), [(0, "int8"), (0.2, "fp16")])
    def test_a_loss_that_varies_between_batches_needs_room(self, costs, spread, precision):
        model, signs = stack(1), [0, 1, -1, 1, 0, -1, 1, -1]

        def metric(y, batch):
            """Any 8-bit program loses 0.01 on average."""
            return -(relative_error(y, model(batch[0])) > 0.002) * (0.01 + spread * batch[1])

        data = list(zip(batches(), signs, strict=True))
        assert precisions(auto(model, (data[0][0],), data=data, metric=metric, tolerance=0.02)) == [precision]

    @pytest.mark.parametrize(("tolerance", "all_lowered"), [(0.001, False), (0.1, True)])
    def test_too_few_samples_for_the_tolerance_leave_the_word_to_the_outputs(self, costs, tolerance, all_lowered):
        model, data, costs["int8"] = stack(), batches(), 3
        fast = auto(model, data=data, metric=lambda *_: 1, tolerance=tolerance)
        assert (
            (precisions(fast) == ["fp8"] * 4) == all_lowered == (relative_error(fast(data[1]), model(data[1])) > 0.05)
        )


@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_layers_that_overflow_fp16_go_to_bf16_or_fp32(costs, source):
    model, data = stack().to(source), [x.to(source) for x in batches()]
    model[1].weight *= 3e5
    model[2].weight /= 3e2
    costs["bf16"], costs["int8"], costs["fp8"] = 2.5, 3, 3
    fast = auto(model, data=data)
    assert precisions(fast) == ["fp16", "bf16", "bf16", "fp16"] and "FP16 ends at" in fast.report.layers[1].reason
    assert relative_error(fast(data[1]), model(data[1])) < 0.02
    if source == torch.float32:
        assert precisions(auto(model, data=data, tolerance=1e-3)) == ["fp16", "fp32", "fp32", "fp16"]


def test_overflow_in_one_held_out_batch_is_found(costs):
    data = batches()
    data[1] *= 1e6
    assert precisions(auto(stack(2), data=data)) == ["bf16"] * 2


def test_an_input_or_a_sum_beyond_fp16_stays_finite(costs):
    model = Function(
        lambda a, b, x, y: b(((h := a(x)) + h.abs() * 3e4 + h * 3e4) / 1e5 + y / 1e6), a=stack(1), b=stack(1)
    )
    data = [(x * 3, x * 1e6) for x in batches()]
    assert relative_error(auto(model, data=data)(*data[1]), model(*data[1])) < 0.05


def test_an_fp16_transformer_keeps_its_merged_projections_in_one_product(costs):
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=99, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=128
    )
    model = Function(lambda m, ids: m(ids)[0], m=BertModel(config)).half()
    data = [torch.randint(99, (size, 16)) for size in (4, 4, 2, 4)]
    fast = auto(model, data=data)
    assert precisions(fast) == ["int8", "fp16", "int8", "int8", "int8"]
    assert fast.report.layers[0].layer.endswith("query and 2 more")
    assert relative_error(fast(data[2]), model(data[2])) < 0.05


def test_a_model_that_brings_its_scales_needs_no_data(costs):
    data = batches()
    model = qat.prepare(stack(2), data).eval()
    report = auto(model, [Input((64, 32))]).report
    assert [(row.precision, row.reason) for row in report.layers] == [("int8", "the model brings its scales")] * 2
    assert "On synthetic data" in report.notes[-1]
    costs["int8"] = 3
    assert precisions(auto(model, (data[0],))) == ["fp16"] * 2


def test_a_model_without_products(costs):
    x = torch.randn(4, 8)
    assert relative_error(auto(Function(torch.tanh), data=[x, x + 1])(x), x.tanh()) < 1e-3


def test_the_program_and_the_scales_are_saved(costs, tmp_path, monkeypatch):
    model, data = stack(), batches()
    fast = auto(model, data=data, calibration=Calibration(save=tmp_path / "scales"))
    fast.save(tmp_path / "m.kiln")
    others = [
        auto(model, (data[1],), calibration=Calibration(load=tmp_path / "scales")),
        kilnrt.load(tmp_path / "m.kiln", device="cpu"),
    ]
    assert others[1].report.layers == fast.report.layers
    monkeypatch.setattr("kilnrt.artifact.manifest.Manifest.mismatch", lambda *_: "it is from elsewhere")
    for other in (*others, kilnrt.load(tmp_path / "m.kiln", device="cpu")):
        assert torch.equal(other(data[2]), fast(data[2])) and other.report.precision == "auto (4 int8)"


def test_the_command_line_takes_a_folder_of_batches(costs, tmp_path):
    torch.export.save(torch.export.export(stack(), (torch.ones(64, 32),)), tmp_path / "m.pt2")
    (tmp_path / "data").mkdir()
    for number, x in enumerate(batches(4)):
        np.savez(tmp_path / f"data/{number}.npz", input=x.numpy())
    command = f"build {tmp_path}/m.pt2 -o {tmp_path}/m.kiln --device cpu --precision auto --data {tmp_path}/data"
    done = CliRunner().invoke(app, [*command.split(), "--tolerance", "0.015", "--json"], catch_exceptions=False)
    report = json.loads(done.stdout)["report"]
    assert {row["precision"] for row in report["layers"]} == {"int8", "fp16"} and report["checks"][-1]["error"] < 0.015


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "auto needs data="),
        ({"data": [torch.ones(4, 16)]}, "at least two batches"),
        ({"metric": lambda *_: math.nan}, "metric goes from nan"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(KilnError, match=message):
        auto(mlp(), (torch.ones(4, 16),), **({"data": batches(2, (4, 16))} | options))
