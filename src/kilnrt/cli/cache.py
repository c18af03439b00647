"""`kilnrt cache`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from kilnrt.cli import common
from kilnrt.core.errors import FileError

if TYPE_CHECKING:
    from kilnrt.core.store import Entry


class Action(StrEnum):
    list = "list"
    clear = "clear"


def cache(
    action: Annotated[Action, Argument(help="Show the entries, or remove them all.")] = Action.list,
    cache_dir: Annotated[Path | None, Option(help="The cache's folder, if it is not the default one.")] = None,
    json: common.Json = False,
) -> None:
    """List or clear the cache of programs, engines and tuning results."""
    from kilnrt.core.store import Store
    from kilnrt.reports.table import table
    from kilnrt.reports.text import printable

    store = Store.of(cache_dir or True)
    if store.folder is None:
        raise FileError("This user has no home folder, and so no cache. Set KILNRT_CACHE_DIR.")
    entries = store.clear() if action is Action.clear else store.entries()
    kinds = {kind: _total([e for e in entries if e.kind == kind]) for kind in sorted({e.kind for e in entries})}
    data = {"folder": str(store.folder), "limit": store.limit, **_total(entries), "kinds": kinds}
    size = f"{len(entries)} entries, {_mib(data['bytes'])} MiB"
    if action is Action.clear:
        return common.show(json, data, printable(f"Removed {size}, from {store.folder}"))
    programs = [_program(entry) for entry in entries if entry.kind == "programs"]
    totals = [(kind, total["entries"], _mib(total["bytes"])) for kind, total in kinds.items()]
    rows = [(p["key"][:8], p["last_used"][:16], _mib(p["bytes"]), p["plan"], p["model"]) for p in programs]
    sections = [
        printable(f"{store.folder}: {size} of at most {_mib(store.limit)}"),
        totals and table(("kind", "entries", "MiB"), totals),
        rows and table(("program", "last used", "MiB", "plan", "model"), rows),
    ]
    common.show(json, data | {"programs": programs}, "\n\n".join(section for section in sections if section))


def _program(entry: Entry) -> dict[str, Any]:
    from kilnrt.artifact import container

    used = datetime.fromtimestamp(entry.last_used).astimezone().isoformat(" ", "seconds")
    found = {"key": entry.path.name, "bytes": entry.bytes, "last_used": used}
    try:
        with container.opened(entry.path) as (manifest, _):
            report, signature = manifest.report, manifest.signature
            inputs = ", ".join(f"{spec.name}{signature.shape_text(spec)}" for spec in signature.inputs)
            model = f"{report['reference']}; {report['precision']}; {inputs}"
            return found | {"model": model, **{name: report[name] for name in ("plan", "device", "cache_key")}}
    except FileError:
        return found | {"model": "unreadable", "plan": None, "device": None, "cache_key": {}}


def _total(entries: Sequence[Entry]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": sum(entry.bytes for entry in entries)}


def _mib(size: Any) -> str:
    return f"{size / 2**20:.1f}"
