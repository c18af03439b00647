"""Quantisation-aware training, its events and its bars."""

import copy
import io
import json
import os
import pty
import re
import subprocess
import sys
import termios
from pathlib import Path

import pytest
import torch
from digits import accuracy, classifier, digits, loader, top1
from support import compile_on, mlp, python, relative_error, trained_like
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import kilnrt
from kilnrt import KilnError, qat
from kilnrt.core import training


def toy(count=50):
    """A prepared model and its data, the same in every process."""
    torch.manual_seed(0)
    samples = TensorDataset(torch.randn(count, 16), torch.randint(16, (count,)))
    return qat.prepare(mlp(), DataLoader(samples, 10), progress=False), samples


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_training_wins_back_what_three_bits_lose(device):
    source = classifier()
    before = copy.deepcopy(source)
    model = qat.prepare(source, loader("validation"), bits=3, calibration="max")
    calibrated = accuracy(model)
    settings = {"validation": loader("validation"), "metric": top1, "optimizer": 1e-3}
    qat.fit(model.to(device), loader("train", shuffle=True), epochs=3, **settings)
    trained, images = accuracy(model.cpu()), digits("test")[0]
    print(f"float {accuracy(source):.4f}, calibrated {calibrated:.4f}, trained {trained:.4f}")
    assert accuracy(source) - calibrated >= 0.02 and trained - calibrated >= (accuracy(source) - calibrated) / 2
    fast = compile_on(device, model, (images,))
    assert fast.report.precision == "int8" and (fast(images).argmax(1) == model(images).argmax(1)).float().mean() > 0.99
    assert_same_weights(source, before)


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_a_prepared_model_learns_its_scales_in_a_users_loop_and_becomes_an_engine(format):
    source = trained_like(nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.Linear(14, 16), nn.Linear(16, 16)))
    x = torch.randn(16, 4, 16)
    model = qat.prepare(source, iter([x]), precision=format, exclude="3")
    gains = [tensor for name, tensor in model.named_parameters() if name.endswith("gain")]
    assert len(gains) == 4 and 1e-4 < relative_error(model(x), source(x)) < 0.06
    with torch.enable_grad():
        model(x).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert all(gain.any() for gain in gains)
    assert kilnrt.build_engine(model, [kilnrt.Input((kilnrt.Dim("n", max=16), 4, 16))], device="cpu", precision="fp16")
    with pytest.raises(KilnError, match=f"is quantised for {format}, not"):
        kilnrt.compile(model, (x,), precision="int8" if format == "fp8" else "fp8")


def test_a_transformer_layer_is_quantised_in_eval_mode_too():
    source, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), torch.randn(4, 6, 16)
    model = qat.prepare(source, [{"src": x, "labels": x}])
    with torch.enable_grad():  # Keeps torch from its fused path, which would skip the layers' hooks.
        wanted = model(x)
    assert relative_error(model(x), wanted) < 1e-3 < relative_error(source(x), wanted)


def test_distillation_needs_no_labels():
    source, images = classifier(), digits("train")[0][:1000].split(100)
    model = qat.prepare(source, images, bits=3)
    before = relative_error(model(images[0]), source(images[0]))
    qat.fit(model, images, epochs=5, teacher=source, distillation=1, optimizer=1e-3)
    assert relative_error(model(images[0]), source(images[0])) < before * 0.8


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    def run(epochs, **settings):
        model, samples = toy()
        shuffled, validation = DataLoader(samples, 8, shuffle=True), DataLoader(samples, 25)
        return model, qat.fit(model, shuffled, epochs=epochs, validation=validation, optimizer=1e-2, **settings)

    whole, history = run(4)
    run(2, checkpoint=tmp_path / "run.pt")
    events, shown = [], io.StringIO()
    resumed, again = run(4, checkpoint=tmp_path / "run.pt", on_event=events.append, progress=qat.TrainingBars(shown))
    assert_same_weights(resumed, whole)
    assert again == history and events[:2] == [training.TrainingStarted(4, 2), training.EpochStarted(3, 50)]
    assert re.match(r"\rtraining +50%.* 2/4 epochs", shown.getvalue())
    (tmp_path / "run.pt").write_text("notes")
    with pytest.raises(KilnError, match="is no checkpoint"):
        run(4, checkpoint=tmp_path / "run.pt")
    assert (tmp_path / "run.pt").read_text() == "notes"


def test_an_early_stop_keeps_the_best_weights():
    (model, samples), scores, events, weights = toy(), iter([1, 3, 2, 2]), [], []

    def listen(event):
        events.append(type(event).__name__)
        weights.extend([copy.deepcopy(model)] if isinstance(event, training.EpochFinished) else [])

    data = [samples.tensors]
    qat.fit(model, data, epochs=9, validation=data, metric=lambda *_: next(scores), patience=2, on_event=listen)
    test = ["TestStarted", "BatchFinished", "TestFinished"]
    epoch = ["EpochStarted", "BatchFinished", *test, "EpochFinished"]
    assert events == ["TrainingStarted", *test, *epoch * 3, "TrainingStopped", "TrainingFinished"]
    assert_same_weights(model, weights[0])
    assert not model.training and not torch.equal(model[0].bias, weights[2][0].bias)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (lambda data: {"data": iter(data)}, "read once is empty"),
        (lambda data: {"data": [data[0][0]]}, "needs labels"),
        (lambda data: {"data": data[0][0]}, "takes batches"),
        (lambda data: {"data": [(data[0][0] * torch.nan, data[0][1])]}, "not finite in epoch 1"),
        (lambda data: {"epochs": 0}, "whole number"),
        (lambda data: {"patience": 2}, "need validation="),
        (lambda data: {"teacher": mlp().train()}, "eval mode"),
    ],
)
def test_mistakes(settings, message):
    model, samples = toy()
    with pytest.raises(KilnError, match=message):
        qat.fit(model, **({"data": [samples.tensors], "epochs": 2} | settings([samples.tensors])))
    assert all(tensor.isfinite().all() for tensor in model.parameters())


def counted_runs(size):
    """49 samples leave one process with less in the last step, or with nothing."""
    results = {}
    for kind in ("loader", "sampler", "list", "shares"):
        (model, samples), events, seen = toy(49), [], []
        spread = kind == "sampler" and torch.distributed.is_initialized()
        data = DataLoader(samples, size, sampler=DistributedSampler(samples, shuffle=False) if spread else None)
        data, optimizer = list(data) if kind == "list" else data, torch.optim.SGD(model[2:].parameters(), 0.1)
        settings = {
            "validation": data,
            "optimizer": optimizer,
            "on_event": events.append,
            "progress": "RANK" in os.environ,
        }
        if kind == "shares" and torch.distributed.is_initialized():
            data = settings["validation"] = list(data)[torch.distributed.get_rank() :: 2]
            with pytest.raises(KilnError, match="pass sharded=True"):
                qat.fit(model, data, epochs=1)
            settings["sharded"] = True
        (metrics,) = qat.fit(model, data, epochs=1, metric=lambda _, batch: batch[0].mean(), **settings)
        for event in events:
            seen += [event.samples] if isinstance(event, training.EpochStarted | training.BatchFinished) else []
        results[kind] = {"metrics": metrics, "seen": seen}
    return results


def test_two_processes_count_each_sample_once_and_train_as_one_does(tmp_path):
    done = python("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__, tmp_path, timeout=300)
    assert done.returncode == 0, done.stderr
    alone = counted_runs(16)
    for rank in "01":
        for kind, found in json.loads((tmp_path / rank).read_text()).items():
            assert found["seen"] == alone[kind]["seen"] == [16, 32, 48, 49, 49, *[16, 32, 48, 49] * 2]
            assert found["metrics"] == pytest.approx(alone[kind]["metrics"], abs=1e-4)
    assert len(re.findall(r"epoch 1 +0%", done.stderr)) == 4  # One bar a run, from rank 0.


IN_A_TERMINAL = """
import os, signal, sys, test_qat
from kilnrt import qat

model, samples = test_qat.toy()
data = [samples.tensors] * 2

class Breaking:
    def __init__(self, act):
        self.act = act

    def __iter__(self):
        yield data[0]
        self.act()

qat.fit(model, data, epochs=5, validation=data, metric=lambda *_: 0.5, patience=1)
qat.fit(model, data, epochs=2, progress=qat.TrainingBars(leave=True))
for act, bars in ((lambda: 1 / 0, None), (lambda: signal.raise_signal(2), qat.TrainingBars(leave=True, run_bar=False))):
    try:
        qat.fit(model, Breaking(act), epochs=2, progress=bars)
    except (ZeroDivisionError, KeyboardInterrupt):
        print("caught", file=sys.stderr)
"""


def shown_in_a_terminal(code, width):
    pyte = pytest.importorskip("pyte")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (20, width))
    path = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    process = subprocess.Popen([sys.executable, "-c", code], stderr=theirs, env=os.environ | {"PYTHONPATH": path})
    os.close(theirs)
    stream = pyte.ByteStream(screen := pyte.Screen(width, 20))
    with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):  # A closed terminal ends in an error.
        while True:
            stream.feed(terminal.read(4096))
    assert process.wait() == 0
    return "\n".join(line.rstrip() for line in screen.display).strip()


def test_a_narrow_terminal_cuts_no_number_short():
    shown = shown_in_a_terminal(IN_A_TERMINAL.partition("qat.fit(model, data, epochs=2")[0], 80)
    assert re.match(r"training 1/5, loss=\S+e\+00, validation_loss=\S+e\+00, metric=5\.000e-01\n", shown)


def test_what_a_terminal_shows_at_the_end():
    shown, loss = shown_in_a_terminal(IN_A_TERMINAL, 140), r"loss=\d\.\d{3}e\+00"
    print(shown)
    wanted = [
        rf"training  20%.* 1/5 epochs .*{loss}, validation_{loss}, metric=5\.000e-01\]",
        "Training stopped: validation has not improved since the start",
        rf"epoch 1 100%.* 100/100 samples .*{loss}\]",
        rf"epoch 2 100%.* 100/100 samples .*{loss}\]",
        rf"training 100%.* 2/2 epochs .*{loss}\]",
        r"training   0%.* 0/2 epochs .*",
        "Training stopped: ZeroDivisionError: division by zero",
        "caught",
        rf"epoch 1 50/\? samples .*{loss}\]",
        "Training stopped: Ctrl-C",
        "caught",
    ]
    assert re.fullmatch("\n".join(wanted), shown)


if __name__ == "__main__":
    (Path(sys.argv[1]) / os.environ["RANK"]).write_text(json.dumps(counted_runs(8)))
