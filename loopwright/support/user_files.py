"""Writing to a path that the user names, without losing what is there.

Each folder that gets results also gets a manifest, with the SHA-256 of every file written there. A file is replaced
only if the manifest shows that it is an unchanged result of the same kind. The manifest lies in the folder, and not
among the caches, so that it moves with the files.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from loopwright.support.errors import ArgumentError
from loopwright.support.file_cache import write_whole, writing_whole

MANIFEST: Final = ".loopwright.json"
LOCK: Final = ".loopwright.lock"
HOW_TO_OVERWRITE: Final = "give --overwrite (in Python, overwrite=True)"


@dataclass(frozen=True)
class Destination:
    """A user's folder, with the kind of result that is to be written there."""

    folder: Path
    kind: str
    """A word such as "export" or "search". One kind of result never replaces another."""
    overwrite: bool = False

    @classmethod
    def of_file(cls, path: str | os.PathLike[str], kind: str, overwrite: bool) -> tuple[Destination, str]:
        """Return the destination of a single file, and its name there. A link stands for the file that it names."""
        file = Path(path).expanduser()
        if file.is_symlink() and not _is_stream(file):
            file = Path(os.path.realpath(file))
        return cls(file.parent, kind, overwrite), file.name

    def check(self, names: Iterable[str]) -> None:
        """Raise what `write` would raise for these files, so that a command can refuse before its long work."""
        with writing_into(self.folder):
            if files := [name for name in names if not _is_stream(self.folder / name)]:
                self._check_replaceable(dict.fromkeys(files))
                with tempfile.TemporaryFile(dir=self.folder) as probe:
                    probe.write(b"\0")

    def write(self, contents: Mapping[str, bytes]) -> None:
        """Write all of the files or none. No earlier file is replaced until every new one is on disk."""
        with writing_into(self.folder):
            files = {name: content for name, content in contents.items() if not _is_stream(self.folder / name)}
            digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            self._check_replaceable(digests)  # a refusal then leaves no lock file behind
            with locked(self.folder) if files else contextlib.nullcontext(), contextlib.ExitStack() as drafts:
                present = self._check_replaceable(digests)
                for name, content in contents.items():
                    (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                    drafts.enter_context(writing_whole(self.folder / name)).write_bytes(content)
                if files:
                    self._remember(digests, present)

    def _check_replaceable(self, new_digests: Mapping[str, str | None]) -> dict[str, str]:
        """Raise an error if writing these files would lose anything.

        Return the digests of those that are unchanged results. A file that is empty, or identical to its new content,
        can always be replaced.
        """
        manifest, unchanged, problems = self._manifest(), {}, []
        for name, new_digest in new_digests.items():
            path = self.folder / name
            if path.is_dir() or name in (MANIFEST, LOCK):
                raise ArgumentError(f"cannot write {path}: it is {'a folder' if path.is_dir() else 'a reserved name'}")
            if not path.is_file() or not path.stat().st_size:
                continue
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
            match manifest.get(name):
                case {"kind": self.kind, "sha256": list(known)} if digest in known:
                    unchanged[name] = digest
                case _ if digest == new_digest or self.overwrite:
                    pass
                case {"kind": self.kind}:
                    problems.append(f"{path} has been changed since Loopwright wrote it")
                case _:
                    problems.append(f"{path} exists and is not known to be from an earlier {self.kind}")
        if problems:
            raise ArgumentError(
                f"{'; '.join(problems)}. What is there would be lost: choose another path, or {HOW_TO_OVERWRITE}"
            )
        return unchanged

    def _manifest(self) -> dict[str, Any]:
        """Return the folder's manifest.

        If it is missing or damaged it is empty, so no file counts as an earlier result.
        """
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
        except (OSError, ValueError, RecursionError):
            return {}
        return manifest if isinstance(manifest, dict) else {}

    def _remember(self, digests: Mapping[str, str], present: Mapping[str, str]) -> None:
        """Add the new files' digests to the manifest.

        Each entry keeps the old digest too, since a crash may come before the new file replaces the old one.
        """
        manifest = {name: entry for name, entry in self._manifest().items() if os.path.exists(self.folder / name)}
        for name, digest in digests.items():
            manifest[name] = {"kind": self.kind, "sha256": sorted({digest, present.get(name, digest)})}
        write_whole(self.folder / MANIFEST, json.dumps(manifest, indent=1, sort_keys=True).encode())


def write_file(path: str | os.PathLike[str], content: bytes, kind: str, *, overwrite: bool) -> None:
    destination, name = Destination.of_file(path, kind, overwrite)
    destination.write({name: content})


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a user's folder, after waiting for other writers.

    The lock ends with its process, so it cannot go stale.
    """
    import filelock  # it is slow to import, and workers never need it

    with filelock.FileLock(folder / LOCK):
        yield


@contextlib.contextmanager
def writing_into(folder: Path) -> Iterator[None]:
    """Create a user's folder, and turn any failure to write there into an error that names it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ArgumentError(f"cannot write to the folder {folder}: {error.strerror}") from None


def _is_stream(path: Path) -> bool:
    """Return whether a path is a pipe or a device, such as /dev/stdout. Those hold nothing that could be lost."""
    return path.exists() and not (path.is_file() or path.is_dir())
