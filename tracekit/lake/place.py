"""Where a lake is: a folder, or any fsspec URL. Paths here are relative to it."""

import json
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Self, TypeVar

from instrumented_engine.errors import install_hint
from tracekit.errors import TracekitError
from tracekit.lake import layout
from tracekit.lake.layout import DRAFTS, LAKE_FORMAT, MARKER, NEVER_NS, SPANS, Part

Item = TypeVar("Item")
Result = TypeVar("Result")

LOOK_BACK_NS = 3600 * layout.SECOND_NS
"""A span is found from any time that it covers, up to this long after it starts."""

_CALLS_AT_ONCE = 16
_DRAFT_GRACE_S = 3600


def is_url(trace: str) -> bool:
    return bool(re.match(r"[\w+.-]{2,}(://|::)", trace))


def is_lake(trace: str) -> bool:
    return is_url(trace) or os.path.isfile(Path(trace, MARKER))  # noqa: PTH113  # It never raises.


def without_secrets(place: str) -> str:
    return re.sub(r"(?<=://)[^/]*@|\?.*", "", place) if is_url(place) else place


class Lake:
    def __init__(self, place: str) -> None:
        import fsspec  # Only lakes pay for it.

        self.place = place.rstrip("/") if is_url(place) else str(Path(place).resolve())
        self.name = without_secrets(place)
        with self._explaining("reach"):
            # Other writers change it, so no listing may be remembered.
            self._fs, root = fsspec.url_to_fs(self.place, use_listings_cache=False)
        self._root: str = root.rstrip("/")
        self._is_local = "file" in self._fs.protocol

    def __reduce__(self) -> tuple[Callable[[str], "Lake"], tuple[str]]:
        """A worker connects by itself, with its own credentials."""
        return Lake, (self.place,)

    @classmethod
    def open(cls, place: str) -> Self:
        lake = cls(place)
        try:
            version = json.loads(lake.read(MARKER))["format"]
        except FileNotFoundError:
            raise TracekitError(f"there is no lake at {lake.name}: make one with tracekit ingest --lake") from None
        except (ValueError, LookupError, TypeError):
            raise TracekitError(f"{lake.name} is not a tracekit lake: its {MARKER} gives no format") from None
        if version != LAKE_FORMAT:
            raise TracekitError(
                f"{lake.name} has lake format {version}, and this tracekit reads {LAKE_FORMAT}: upgrade it"
            )
        return lake

    @classmethod
    def open_or_create(cls, place: str) -> Self:
        lake = cls(place)
        if not (held := set(lake._names("")) - {DRAFTS}):
            lake.write(MARKER, json.dumps({"format": LAKE_FORMAT}).encode())
        elif MARKER not in held:
            raise TracekitError(f"{lake.name} holds other files, such as {min(held)}; a new lake needs an empty place")
        return cls.open(place)

    def windows(self) -> list[int]:
        """The start of each that holds spans, in order."""
        return sorted(start for start in map(layout.parse_window, self._names(SPANS)) if start is not None)

    def parts(self, since_ns: int = 0, until_ns: int = NEVER_NS) -> list[Part]:
        """Those with spans in that time. Only its windows are listed."""
        windows = [one for one in self.windows() if since_ns - LOOK_BACK_NS - layout.WINDOW_NS < one < until_ns]
        listed = self.each(lambda window_ns: self.parts_in(layout.window_folder(window_ns)), windows)
        return [part for parts in listed for part in parts if part.overlaps(since_ns, until_ns)]

    def parts_in(self, folders: str) -> list[Part]:
        return sorted(filter(None, map(layout.parse_part, self.files(f"{SPANS}/{folders}"))))

    def files(self, folder: str) -> dict[str, int]:
        """All that lie under it, with their sizes in bytes."""
        with self._explaining("list"):
            found = self._fs.find(self._full(folder), detail=True)
        return {path.removeprefix(f"{self._root}/"): facts["size"] for path, facts in found.items()}

    def read(self, path: str) -> bytes:
        with self._explaining("read"):
            return bytes(self._fs.cat_file(self._full(path)))

    @contextmanager
    def opened(self, path: str) -> Iterator[IO[bytes]]:
        """For reading a little of a large file."""
        with self._explaining("read"), self._fs.open(self._full(path), cache_type="none") as file:
            yield file

    @contextmanager
    def fetched(self, paths: list[str]) -> Iterator[list[Path]]:
        """As files on this machine, in a folder whose name is no pattern. Raises `FileNotFoundError`."""
        with tempfile.TemporaryDirectory(prefix="tracekit-") as folder:
            copies = {path: Path(folder, f"{number}.parquet") for number, path in enumerate(paths)}
            self.each(lambda path: self._fetch(path, copies[path]), paths)
            yield list(copies.values())

    def write(self, path: str, data: bytes) -> None:
        with self.writing(path) as draft:
            draft.write_bytes(data)

    @contextmanager
    def writing(self, path: str) -> Iterator[Path]:
        """Gives a local file to fill. It then appears in the lake whole, or not at all."""
        with tempfile.TemporaryDirectory(prefix="tracekit-") as folder:
            yield (filled := Path(folder, "draft"))
            with self._explaining("write to", may_be_gone=False):
                if self._fs.async_impl:  # An object store, where an upload shows only once it is complete.
                    self._fs.put_file(str(filled), self._full(path))
                else:
                    self._put_by_renaming(filled, self._full(path))

    def remove(self, paths: Iterable[str]) -> None:
        """Another writer may have removed them already."""

        def remove_one(path: str) -> None:
            with suppress(FileNotFoundError), self._explaining("remove from"):
                self._fs.rm_file(self._full(path))

        self.each(remove_one, paths)

    def remove_folder(self, folder: str) -> None:
        with suppress(FileNotFoundError), self._explaining("remove from"):
            self._fs.rm(self._full(folder), recursive=True)

    def remove_abandoned_drafts(self) -> None:
        """Those that killed writers left. Each is named after the time when it was begun."""
        oldest = f"{time.time() - _DRAFT_GRACE_S:012.0f}"
        self.remove(f"{DRAFTS}/{name}" for name in self._names(DRAFTS) if name < oldest)

    def each(self, call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Calls to a remote store mostly wait, so several are made at once."""
        if self._is_local:
            return list(map(call, items))
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            return list(pool.map(call, items))

    def _fetch(self, path: str, copy: Path) -> None:
        with self._explaining("read"):
            if self._is_local:
                shutil.copyfile(self._full(path), copy)
            else:
                self._fs.get_file(self._full(path), str(copy))

    def _put_by_renaming(self, filled: Path, target: str) -> None:
        draft = self._full(f"{DRAFTS}/{time.time():012.0f}-{uuid.uuid4().hex}")
        for path in (draft, target):
            self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        self._fs.put_file(str(filled), draft)
        if not self._is_local:
            self._fs.mv(draft, target)
            return
        with Path(draft).open("ab") as file:
            os.fsync(file.fileno())  # Or a power cut could leave an empty file under its final name.
        Path(draft).replace(target)

    def _names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._explaining("list"):
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self._full(folder), detail=False)]
        return []

    def _full(self, path: str) -> str:
        return f"{self._root}/{path}".rstrip("/")

    @contextmanager
    def _explaining(self, action: str, *, may_be_gone: bool = True) -> Iterator[None]:
        """Each store's library has exceptions of its own."""
        try:
            yield
        except Exception as error:
            if may_be_gone and isinstance(error, FileNotFoundError):
                raise
            reason = (getattr(error, "strerror", None) or str(error)).replace(self.place, self.name)
            if isinstance(error, ImportError) and self.place.startswith("s3"):
                reason = f"S3 needs s3fs: {install_hint('s3')}"
            raise TracekitError(f"cannot {action} the lake {self.name}: {reason}") from error
