"""A torch archive, unpickled into stubs. No name in the file is imported, so none of its code can run."""

from __future__ import annotations

import io
import pickle
import re
import sys
import zipfile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._io import MB
from .anchors import UnsupportedModelError

MAX_MEMBER_BYTES = 64 * MB
# Each opcode may create an object, and each name creates a class, so the size alone does not bound time and memory.
MAX_PICKLE_OPCODES = 2_000_000
MAX_PICKLE_NAMES = 5_000
MAX_PICKLE_ARGUMENTS = 100
_DTYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.DoubleStorage": torch.float64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
}


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise UnsupportedModelError(f"exceeds the limit of {limit:,} {unit}")


class Stub(dict):
    """Replaces the result of a class or function named in the pickle, and records its arguments, state and items."""

    __slots__ = "args", "state"
    __hash__ = object.__hash__  # type: ignore[assignment]
    name = ""
    args: tuple[Any, ...]
    state: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Stub:
        _check_limit(len(args) + len(kwargs), MAX_PICKLE_ARGUMENTS, "arguments in a pickled call")
        stub = super().__new__(cls)
        stub.args = args
        stub.state = None
        return stub

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *args: Any) -> Stub:
        return Stub(*args)

    def extend(self, items: Any) -> None:
        pass

    append = add = extend


def as_finite_number(value: Any) -> float | None:
    """Return `value` if it is a finite int or float, the value of a numpy scalar's stub, and otherwise None."""
    if isinstance(value, Stub) and value.name.endswith("multiarray.scalar"):
        dtype, content = value.args
        if re.fullmatch("[fiu][1248]", dtype.args[0]):
            content = content if isinstance(content, bytes) else content.args[0].encode("latin-1")
            value = np.frombuffer(content, dtype.state[1] + dtype.args[0]).item()
    return value if type(value) in (int, float) and abs(value) <= sys.float_info.max else None


class _CountingDispatch(dict):
    """The unpickler's table of opcode handlers, which counts its lookups."""

    count = 0

    def __getitem__(self, opcode: int) -> Any:
        self.count += 1
        _check_limit(self.count, MAX_PICKLE_OPCODES, "pickle opcodes")
        return super().__getitem__(opcode)


class _Unpickler(pickle._Unpickler):  # the C implementation sizes its memo by an index in the file
    def __init__(self, content: bytes) -> None:
        super().__init__(io.BytesIO(content))
        self._classes: dict[str, type] = {}
        # BYTEARRAY8 allocates its declared length before reading. BINBYTES8 has the same encoding, and does not.
        handlers = {**self.dispatch, pickle.BYTEARRAY8[0]: self.dispatch[pickle.BINBYTES8[0]]}
        self.dispatch = _CountingDispatch(handlers)  # type: ignore[misc]

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module[:200]}.{name[:200]}"
        if full_name not in self._classes:
            self._classes[full_name] = type("Stub", (Stub,), {"__slots__": (), "name": full_name})
            _check_limit(len(self._classes), MAX_PICKLE_NAMES, "pickled class and function names")
        stub_class = self._classes[full_name]
        # These functions of dill return classes, which the file then instantiates.
        return (lambda *_: stub_class) if module == "dill._dill" and name.endswith("_type") else stub_class

    def persistent_load(self, storage: Any) -> Any:
        return storage


class Archive:
    """A zip file written by `torch.save` or TorchScript. Tensors are read only on request."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self._file = file
        self._directory = file.namelist()[0].partition("/")[0]

    def has_member(self, name: str) -> bool:
        return f"{self._directory}/{name}" in self._file.namelist()

    def read_member(self, name: str) -> bytes:
        member = self._file.getinfo(f"{self._directory}/{name}")
        _check_limit(member.file_size, MAX_MEMBER_BYTES, f"uncompressed bytes in {name[:60]}")
        with self._file.open(member) as file:
            return file.read(member.file_size)

    def load_pickle(self, name: str = "data") -> Any:
        return _Unpickler(self.read_member(f"{name}.pkl")).load()

    def load_tensor(self, value: Any, pickle_name: str = "data") -> Any:
        """Return the tensor that `value`, from the pickle `pickle_name`, is the stub of. Other values are unchanged."""
        if not isinstance(value, Stub) or not value.name.startswith("torch._utils._rebuild_"):
            return value
        if "parameter" in value.name:
            return self.load_tensor(value.args[0], pickle_name)
        (_, storage_class, key, *_), offset, shape, steps, *_ = value.args
        if 0 in shape:  # frombuffer rejects an empty buffer
            return torch.empty(0, dtype=torch.float32, device="cpu")
        content = bytearray(self.read_member(f"{pickle_name}/{key}"))
        tensor: Tensor = torch.frombuffer(content, dtype=_DTYPES[storage_class.name]).as_strided(shape, steps, offset)
        _check_limit(tensor.numel(), MAX_MEMBER_BYTES, "values in a tensor of its head")
        return tensor
