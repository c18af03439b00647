"""A Ray Serve application around a `Predictor`."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from kilnrt.core.errors import InputError, KilnError
from kilnrt.core.extras import needs
from kilnrt.core.spellings import user_path
from kilnrt.serving.predictor import Columns, Predictor

_MAX_REQUESTS = 32


def deployment(path: str | os.PathLike[str], *, device: Any = None, **options: Any) -> Any:
    """An application for `serve.run`. `options` go to `serve.deployment`, and every node must be able to read `path`.

    It answers JSON over HTTP, and arrays through `handle.predict`.
    """
    with needs("ray"):
        from ray import serve
        from starlette.responses import Response

    class Model:
        def __init__(self, path: str, device: Any) -> None:
            self._predictor = Predictor(path, device=device)

        # With no wait, a lone request starts at once, and those that arrive meanwhile form the next batch.
        @serve.batch(max_batch_size=_MAX_REQUESTS, batch_wait_timeout_s=0)
        async def _answer(self, requests: list[Any]) -> list[Columns | KilnError]:
            return await asyncio.to_thread(self._predictor.answer, requests)

        async def predict(self, batch: Mapping[str, Any]) -> Columns:
            answer: Any = await self._answer(batch)  # type: ignore[arg-type, unused-ignore]
            if isinstance(answer, KilnError):
                raise answer
            return answer

        async def __call__(self, request: Any) -> Any:
            try:
                results = await self.predict(_parsed(await request.body()))
                status, body = 200, {name: column.tolist() for name, column in results.items()}
            except KilnError as error:
                status, body = 400 if isinstance(error, InputError) else 500, {"error": str(error)}
            return Response(msgspec.json.encode(body), status, media_type="application/json")

    settings = {"name": "kilnrt", "max_ongoing_requests": 2 * _MAX_REQUESTS} | options
    return serve.deployment(**settings)(Model).bind(os.path.abspath(user_path(path)), device)


def _parsed(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {error}") from None
