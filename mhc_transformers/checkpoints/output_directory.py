"""Output directories that never hold other work, and never look complete before they are."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")  # a name that is no local path may be one
LOCK, STAGE, DRAFT_PREFIX = ".mhc-lock", ".mhc-incomplete", ".mhc-draft-"
RECORD = "mhc_run.json"  # a run's settings or results. A finished adapter's has its base's fingerprint.
MANIFEST = ".mhc-publishing"  # in STAGE while its files are moved up


def list_partly_published(path: Path) -> set[str]:
    manifest = path / STAGE / MANIFEST
    return (
        {Path(name).name for name in manifest.read_text("utf-8").splitlines()} - {"", ".."}
        if manifest.is_file()
        else set()
    )


def remove_path(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def discard_stage(path: Path) -> None:
    for name in (*list_partly_published(path), STAGE, *(draft.name for draft in path.glob(f"{DRAFT_PREFIX}*"))):
        remove_path(path / name)


def list_entries(path: Path) -> set[str]:
    """Return the names in the directory `path`, without the temporary ones of a run."""
    names = {entry.name for entry in path.iterdir() if not entry.name.startswith(DRAFT_PREFIX)}
    return names - {LOCK, STAGE, *list_partly_published(path)}


def check_directory_empty(path: Path) -> None:
    """What a killed run of ours left behind doesn't count."""
    if path.exists() and (not path.is_dir() or list_entries(path)):
        raise FileExistsError(f"{path} exists and is not an empty directory. Name a new one; nothing was changed.")


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Create `path` and keep other runs out of it. A directory that was created here and stays empty is removed."""
    existed, lock = path.exists(), FileLock(path / LOCK, timeout=0)
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"Another run is writing to {path}.") from None
    try:
        discard_stage(path)
        yield
    finally:
        discard_stage(path)
        lock.release()
        (path / LOCK).unlink(missing_ok=True)
        if not existed and not any(path.iterdir()):
            path.rmdir()


def publish_stage(path: Path) -> None:
    """Move the files staged in `path / STAGE` up. The config goes last, because without it nothing loads."""
    entries = sorted((path / STAGE).iterdir(), key=lambda entry: entry.name in ("config.json", "adapter_config.json"))
    (path / STAGE / MANIFEST).write_text("\n".join(entry.name for entry in entries), encoding="utf-8")
    for entry in entries:
        if entry.is_dir():
            remove_path(path / entry.name)
        os.replace(entry, path / entry.name)
    (path / STAGE / MANIFEST).unlink()


@contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """A directory to write into, whose files move up into the vacant `path` if all goes well."""
    with lock_directory(path):
        check_directory_empty(path)  # now that no other run can start
        (path / STAGE).mkdir()
        yield path / STAGE
        publish_stage(path)


@contextmanager
def wrap_write_errors(path: str | Path) -> Iterator[None]:
    """On a full disk, the libraries raise errors of several kinds, and none names the file."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise OSError(f"Can't write {path}: {error}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` only once all of `content` is written."""
    draft = path.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex}")
    try:
        with wrap_write_errors(path):
            draft.write_bytes(content)
            os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
