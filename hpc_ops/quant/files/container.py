"""Reads and writes safetensors files, and says what is wrong with one."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

# A file starts with its header's length, in this many bytes.
_PREFIX_BYTES = 8
_MOST_HEADER_BYTES = 100_000_000


class CheckpointError(ValueError):
    """A file of weights is damaged, is of another kind or version, or does not fit the model."""


def refusal(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"hpc_ops.quant: cannot load {path}: {problem}")


def write(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A reader finds the old file or the new one, whatever happens meanwhile."""
    target = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        save_file(tensors, draft, metadata)
        # safetensors makes a file that only its owner can read.
        usual.touch()
        shutil.copymode(target if target.exists() else usual, draft)
        with draft.open("rb") as stream:
            os.fsync(stream.fileno())
        draft.replace(target)


def read(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors, which may be mapped from the file, and the metadata."""
    with path.open("rb") as stream:
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
        except SafetensorError as error:
            start = stream.read(_PREFIX_BYTES + 1)
            length = int.from_bytes(start[:_PREFIX_BYTES], "little")
            if not start.endswith(b"{") or length > _MOST_HEADER_BYTES:
                raise refusal(path, f"it is not a safetensors file; it starts {start!r}") from None
            header = b"{" + stream.read(max(length - 1, 0))
            problem = _truncation(header, length, path.stat().st_size)
            raise refusal(path, problem or f"it is damaged ({error})") from None


def _truncation(header: bytes, length: int, size: int) -> str | None:
    present = size - _PREFIX_BYTES - length
    if present < 0:
        return f"it is truncated inside its header, at {size} bytes"
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        ends = sorted((entry["data_offsets"][1], name) for name, entry in entries.items())
        cut = [name for end, name in ends if end > present]
    except (ValueError, LookupError, TypeError):
        return None
    if not cut:
        return None
    return f"it is truncated in tensor `{cut[0]}`, and lacks {ends[-1][0] - present} bytes"
