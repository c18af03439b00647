"""The steps of paddle.tensorrt.convert, in kilnrt: a saved model, with its range given and then collected from data."""

import numpy as np
import paddle

import kilnrt

layer = paddle.nn.Sequential(paddle.nn.Linear(3, 3), paddle.nn.ReLU())
layer.eval()
paddle.jit.save(layer, "linear/inference", [paddle.static.InputSpec([-1, 3], name="x")])

rows = kilnrt.Input(min_shape=[1, 3], opt_shape=[2, 3], max_shape=[4, 3])
kilnrt.compile("linear/inference", {"x": rows}).save("given.kiln")  # In place of save_model_dir.

warmup_data = [np.random.rand(batch, 3).astype("float32") for batch in (1, 2, 4)]
kilnrt.compile("linear/inference", data=warmup_data).save("collected.kiln")

x = paddle.randn([3, 3])
for file in ("given.kiln", "collected.kiln"):
    predictor = kilnrt.load(file)  # In place of a Config and create_predictor.
    print(f"{predictor}: largest difference {float((predictor(x) - layer(x)).abs().max()):.1e}")
