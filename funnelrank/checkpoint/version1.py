"""Reads a checkpoint of version 1, which is PyTorch's distributed checkpoint, and runs none of its code."""

import io
import pickle
import zipfile
from typing import Any

import torch
from torch import Tensor

from funnelrank.runs.documents import Damaged
from funnelrank.storage import Location

_RECORDS = {
    "torch.distributed.checkpoint.metadata": (
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
}


class _Record:
    """Stands in for each allowed class, and only keeps its fields."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _RECORDS.get(module, ()):
            return _Record
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return name
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint holds")


def read_index(folder: Location) -> dict[str, Any]:
    """In the form of a later marker's `tensors`."""
    content = (file := folder / ".metadata").read_bytes()
    try:
        stored = _Unpickler(io.BytesIO(content)).load().state
        places = {(key.state["fqn"], key.state["offset"]): at.state for key, at in stored["storage_data"].items()}

        def chunk(name: str, box: dict[str, Any]) -> dict[str, Any]:
            place = places[name, box["offsets"]]
            span = {"start": place["offset"], "stop": place["offset"] + place["length"]}
            return {"offsets": box["offsets"], "shape": box["sizes"], "file": place["relative_path"], **span}

        return {
            name: {
                "dtype": each.state["properties"].state[0],
                "shape": each.state["size"],
                "chunks": [chunk(name, box.state) for box in each.state["chunks"]],
            }
            for name, each in stored["state_dict_metadata"].items()
        }
    except Exception as error:  # a damaged pickle can raise anything
        raise Damaged(
            f"{file}: is damaged, or was not written by funnelrank ({error}). Restore it from a copy."
        ) from error


def read_chunk(content: memoryview, shape: tuple[int, ...]) -> Tensor | None:
    """None if it is damaged. `torch.save` wrote CRCs, which `torch.load` does not look at."""
    archive = io.BytesIO(content)
    try:
        if zipfile.ZipFile(archive).testzip():
            return None
        archive.seek(0)
        tensor: Tensor = torch.load(archive, map_location="cpu", weights_only=True)
        return tensor if tensor.shape == shape else None
    except Exception:
        return None
