"""Where Loopwright keeps things between runs, and a cache of files by the hash of what made them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import platformdirs

from loopwright.ir.errors import ArgumentError


def home() -> Path:
    """`LOOPWRIGHT_HOME`, or the user's cache folder."""
    return Path(os.environ.get("LOOPWRIGHT_HOME") or platformdirs.user_cache_dir("loopwright"))


def digest(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(p.encode() if isinstance(p, str) else p for p in parts)).hexdigest()[:32]


def cached(folder: str, key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes kept under `key`, or else those of `make`. A cache that is damaged or read-only only costs time."""
    path = home() / folder / key
    with contextlib.suppress(OSError):
        check, _, content = path.read_bytes().partition(b"\n")
        if check == digest(content).encode():
            return content
    content = make()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, digest(content).encode() + b"\n" + content)
    return content


@contextlib.contextmanager
def writing_whole(path: Path) -> Iterator[Path]:
    """Give a draft that then replaces the file in one step, so that a crash or a full disk never leaves half of one."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial") as folder:
        draft = Path(folder) / "draft"
        yield draft
        draft.replace(path)


def write_whole(path: Path, content: bytes) -> None:
    with writing_whole(path) as draft:
        draft.write_bytes(content)


@contextlib.contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    """Make a user's folder, and name it if anything cannot be written there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write to the folder {folder}: {error.strerror}") from None
