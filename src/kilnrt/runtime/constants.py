"""The step that gives a program's results which no back end computes: weights, numbers and sizes."""

from __future__ import annotations

from typing import Any

from kilnrt.core.signature import Sizes
from kilnrt.core.sizes import evaluate


def is_constant(settings: dict[str, Any]) -> bool:
    """Whether a saved PyTorch step calls no op of PyTorch's."""
    records = settings.get("nodes", [{"body": ()}])
    return all(record.get("op", "size") == "size" and "body" not in record for record in records)


class ConstantStep:
    """`records` is such a step's graph, whose inputs are the dims."""

    def __init__(self, records: list[dict[str, Any]], weights: dict[str, Any]) -> None:
        self._records, self._weights = records, weights

    def run(self, inputs: list[Any], sizes: Sizes) -> list[Any]:
        values = [*inputs, *sizes]

        def argument(item: Any) -> Any:
            match item:
                case {"node": number}:
                    return values[number]
                case {"tuple": items} | list(items):
                    return list(map(argument, items))
                case {"dict": items}:
                    return {key: argument(entry) for key, entry in items.items()}
            return item

        *body, last = self._records[len(values) :]
        for record in body:
            values.append(
                self._weights[record["weight"]] if "weight" in record else evaluate(*argument(record["args"]))
            )
        return argument(last["output"])

    def reserve(self, sizes: Sizes) -> None:
        pass

    def twin(self) -> ConstantStep:
        return self
