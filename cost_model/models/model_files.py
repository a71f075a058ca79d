"""A model's file: NumPy arrays in a zip, with a JSON header. It holds no pickle and no scikit-learn object."""

from __future__ import annotations

import io
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwright.support import limits
from loopwright.support.errors import FormatError
from loopwright.support.formats import check_version, header
from loopwright.support.user_files import write_file

MODEL_FORMAT: Final = "loopwright.model"
MODEL_VERSION: Final = 1
Arrays: TypeAlias = Mapping[str, NDArray[Any]]
# An array's header may claim any size, and JSON may nest to any depth.
_DAMAGE: Final = (
    AttributeError, EOFError, LookupError, MemoryError, RecursionError, TypeError, ValueError, zipfile.BadZipFile,
    zlib.error,
)  # fmt: skip


def write_model(path: str | os.PathLike[str], head: Mapping[str, Any], arrays: Arrays, *, overwrite: bool) -> None:
    text = json.dumps({**header(MODEL_FORMAT, MODEL_VERSION), **head})
    content: dict[str, Any] = {"head": np.frombuffer(text.encode(), np.uint8), **arrays}
    np.savez_compressed(file := io.BytesIO(), **content)
    write_file(path, file.getvalue(), "model", overwrite=overwrite)


@contextmanager
def reading_model(path: str | os.PathLike[str]) -> Iterator[tuple[dict[str, Any], Arrays]]:
    """Yield a model file's header and arrays.

    An error that they cause inside the block is reported as damage to the file.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise FormatError("it is not a model's file, or is cut short")
            with zipfile.ZipFile(file) as archive:
                limits.MODEL_BYTES.check("it", sum(member.file_size for member in archive.infolist()), FormatError)
            file.seek(0)
            with np.load(file, allow_pickle=False) as content:
                arrays = dict(content)
        head = json.loads(arrays.pop("head").tobytes()) if "head" in arrays else {}
        if head.get("format") != MODEL_FORMAT:
            raise FormatError("it is not a Loopwright model")
        check_version(head["version"], MODEL_VERSION)
        yield head, arrays
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror or error}") from None
    except FormatError as error:
        raise FormatError(f"cannot read {path}: {error}") from None
    except _DAMAGE as error:
        raise FormatError(f"cannot read {path}: it is damaged ({type(error).__name__}: {error})") from None
