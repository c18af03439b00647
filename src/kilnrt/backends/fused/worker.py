"""Compiles Triton kernels, one JSON line in and one out. It runs as a script, and imports Triton alone."""

import base64
import json
import linecache
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any


def compile_kernel(
    folder: Path, source: str, signature: list[str], warps: int, stages: int, registers: int | None, capability: int
) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    (path := folder / "kernel.py").write_text(source)
    linecache.clearcache()  # Triton reads the function's source back through it.
    kernel = runpy.run_path(str(path))["kernel"]
    aligned = {(index,): [["tt.divisibility", 16]] for index, kind in enumerate(signature) if kind.startswith("*")}
    reader = GluonASTSource if kernel.is_gluon() else ASTSource
    described = reader(kernel, dict(zip(kernel.arg_names, signature, strict=True)), attrs=aligned)
    compiled = triton.compile(
        described, GPUTarget("cuda", capability, 32), {"num_warps": warps, "num_stages": stages, "maxnreg": registers}
    )
    # kilnrt passes the arguments itself: a matrix with its shape and strides, and two unused pointers at the end.
    expected = sum(3 + 2 * kind.partition("]")[0].count(",") if "[" in kind else 1 for kind in signature) + 2
    if compiled.asm["ptx"].partition(".entry kernel(")[2].partition(")")[0].count(".param") != expected:
        return {"error": f"Triton {triton.__version__} passes arguments in a way that kilnrt does not know"}
    cubin, described = (base64.b64encode(compiled.asm["cubin"]).decode(), compiled.metadata.tensordesc_meta or ())
    boxes = [(*box["block_size"], box["elem_size"], box["swizzle"]) for box in described]
    return {
        "cubin": cubin,
        "shared_bytes": compiled.metadata.shared,
        "boxes": boxes,
        "warps": compiled.metadata.num_warps,
    }


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        for line in sys.stdin:
            try:
                reply = compile_kernel(Path(folder), **json.loads(line))
            except Exception as error:
                reply = {"error": f"{type(error).__name__}: {str(error)[-600:]}"}
            print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
