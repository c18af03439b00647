"""A Piper voice, whose length depends on the data: each plan's time, and the error against ONNX Runtime."""

import argparse
import statistics
import time

import onnxruntime
import torch
from huggingface_hub import hf_hub_download

import kilnrt
from kilnrt.core.events import PhaseStarted

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--backends", default="tensorrt,eager")
parser.add_argument("--precision")
parser.add_argument("--phonemes", type=int, default=64)
parser.add_argument("--fixed", action="store_true", help="take only that many phonemes, which builds sooner")
given = parser.parse_args()

begun = time.perf_counter()


def log(event):
    if isinstance(event, PhaseStarted) and event.parent is None:
        print(f"{time.perf_counter() - begun:4.0f} s  {event.name}", flush=True)


path = hf_hub_download("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
ids = torch.randint(1, 130, (1, given.phonemes), generator=torch.Generator().manual_seed(0))
length, noisy, quiet = torch.tensor([given.phonemes]), torch.tensor([0.667, 1.0, 0.8]), torch.tensor([0.0, 1.0, 0.0])
phonemes = kilnrt.Dim("phonemes", min=8, opt=given.phonemes, max=given.phonemes * 3 // 2)
inputs = [ids if given.fixed else kilnrt.Input((1, phonemes), example=ids), length, noisy]
voice = kilnrt.compile(path, inputs, backends=given.backends.split(","), precision=given.precision, on_event=log)
print(voice.report, flush=True)

feeds = {"input": ids.numpy(), "input_lengths": length.numpy(), "scales": quiet.numpy()}
wanted = torch.from_numpy(onnxruntime.InferenceSession(path).run(None, feeds)[0])
seconds = []
for _ in range(20):
    started = time.perf_counter()
    found = voice(ids, length, quiet)  # From the host and back, so the call includes the wait for the GPU.
    seconds.append(time.perf_counter() - started)
print(f"{found.numel()} samples in {statistics.median(seconds) * 1e3:.2f} ms; ONNX Runtime gives {wanted.numel()}")
print(f"relative error {float((found - wanted).norm() / wanted.norm()):.1e}")
