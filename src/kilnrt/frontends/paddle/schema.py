"""The protobuf messages of Paddle's files, as far as kilnrt reads them. Other fields are kept, but not parsed."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch

from kilnrt.core.errors import CaptureError
from kilnrt.core.extras import needs

# Each field is name=number:type, with * for a repeated one.
_MESSAGES = {
    "Program": "blocks=1:Block* writer=4:Version",
    "Version": "number=1:int64",
    "Block": "index=1:int32 parent=2:int32 variables=3:Variable* ops=4:Op*",
    "Variable": "name=1:string type=2:Type persistable=3:bool",
    "Type": "kind=1:int32 dense=3:Dense array=4:Dense",
    "Dense": "tensor=1:Tensor",
    "Tensor": "dtype=1:int32 shape=2:int64*",
    "Op": "inputs=1:Slot* outputs=2:Slot* type=3:string attributes=4:Attribute*",
    "Slot": "name=1:string variables=2:string*",
    "Attribute": "name=1:string kind=2:int32 int=3:int32 float=4:float string=5:string ints=6:int32* floats=7:float* "
    "strings=8:string* bool=10:bool bools=11:bool* block=12:int32 long=13:int64 blocks=14:int32* longs=15:int64* "
    "doubles=16:double* variable=17:string variables=18:string* double=19:double scalar=20:Scalar scalars=21:Scalar*",
    "Scalar": "kind=1:int32 bool=2:bool long=3:int64 double=4:double",
}
# The field that holds an attribute's value, by its kind.
ATTRIBUTE_FIELDS = (
    "int", "float", "string", "ints", "floats", "strings", "bool", "bools", "block", "long", "blocks", "longs",
    "doubles", "variable", "variables", "double", "scalar", "scalars",
)  # fmt: skip
DENSE_TENSOR, FEED_LIST, FETCH_LIST, TENSOR_ARRAY = 7, 9, 10, 13
DTYPES = {
    0: torch.bool, 1: torch.int16, 2: torch.int32, 3: torch.int64, 4: torch.float16, 5: torch.float32,
    6: torch.float64, 20: torch.uint8, 21: torch.int8, 22: torch.bfloat16, 23: torch.complex64, 24: torch.complex128,
    32: torch.float8_e4m3fn, 33: torch.float8_e5m2,
}  # fmt: skip


class Malformed(CaptureError):
    """What is wrong with a file. Whoever opened the file adds its name."""


def dtype_of(code: Any) -> torch.dtype:
    if not isinstance(code, int) or code not in DTYPES:
        raise Malformed(f"it has a tensor of the unknown type {code!r:.40}")
    return DTYPES[code]


def parse(name: str, data: bytes) -> Any:
    kind = message(name)
    from google.protobuf.message import DecodeError

    try:
        return kind.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise Malformed("it is cut short, damaged, or in another format") from None


@cache
def message(name: str) -> Any:
    with needs("paddle"):
        from google.protobuf import message_factory
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(name))


@cache
def _pool() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    file, field = descriptor_pb2.FileDescriptorProto(name="paddle.proto"), descriptor_pb2.FieldDescriptorProto
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for text in fields.split():
            field_name, number, kind = text.rstrip("*").replace("=", ":").split(":")
            label = field.LABEL_REPEATED if text.endswith("*") else field.LABEL_OPTIONAL
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            described.field.add(name=field_name, number=int(number), label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
