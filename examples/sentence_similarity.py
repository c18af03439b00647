"""Compiles a pretrained sentence encoder, ranks a few sentences with it, and saves it in two forms."""

from pathlib import Path

import torch
import transformers

import kilnrt

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUESTION = "How is pottery made hard?"
ANSWERS = ["The train leaves at noon.", "Clay is fired in a kiln.", "Cats sleep for most of the day."]

model = transformers.AutoModel.from_pretrained(NAME, dtype=torch.float32).eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokens = tokenizer([QUESTION, *ANSWERS], padding=True, return_tensors="pt", return_token_type_ids=False)

batch, length = kilnrt.Dim("batch", min=1, opt=4, max=8), kilnrt.Dim("length", min=1, opt=32, max=128)
inputs = {name: kilnrt.Input((batch, length), example=tensor) for name, tensor in tokens.items()}
fast = kilnrt.compile(model, inputs, precision="fp16")
print(fast.report, end="\n\n")

hidden = fast(**tokens).last_hidden_state
sentences = torch.nn.functional.normalize((hidden * tokens["attention_mask"][..., None]).sum(1))
print(QUESTION)
for score, answer in sorted(zip((sentences[1:] @ sentences[0]).tolist(), ANSWERS, strict=True), reverse=True):
    print(f"  {score:5.2f}  {answer}")

fast.save("minilm.kiln")
Path("minilm.engine").write_bytes(kilnrt.build_engine(model, inputs, precision="fp16"))
print("\nWrote minilm.kiln, and the plain TensorRT engine minilm.engine.")
