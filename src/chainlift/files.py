"""Finding input files, protecting them from being overwritten, and writing outputs atomically."""

import errno
import glob
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from chainlift.errors import DataError

StrPath = str | os.PathLike[str]

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_HIDDEN_PREFIXES = (".", "_", "~$")


def expand_path(source: StrPath) -> list[Path]:
    """Return the sorted files of a file name, directory or glob; a directory's without hidden files and `_SUCCESS`."""
    path = Path(source).expanduser()
    if path.is_dir():
        matches = [file for file in path.rglob("*") if not _is_hidden(file.relative_to(path))]
    elif path.exists():
        return [path]
    else:
        matches = [Path(name) for name in glob.glob(str(path), recursive=True)]  # noqa: PTH207 (may be absolute)
    return sorted(file for file in matches if file.is_file())


def _is_hidden(path: Path) -> bool:
    return any(name.startswith(_HIDDEN_PREFIXES) for name in path.parts)


def check_output_paths(outputs: Iterable[StrPath], inputs: Iterable[StrPath | None]) -> None:
    """Raise DataError if an output is one of the `inputs`, under any name, or cannot be written."""
    sources = [file for source in inputs if source is not None for file in expand_path(source)]
    for path in _resolve_outputs(outputs):
        for source in sources:
            if path.exists() and path.samefile(source):
                raise DataError(f"The output {path} would overwrite the input {source}. Choose another name for it.")


class DerivedOutput:
    """A result or a model, which must not be saved over the files that it was derived from."""

    input_paths: tuple[Path, ...] = ()


def record_input_paths[Output](output: Output, *sources: object) -> Output:
    """Store the files of each path among `sources` on `output` and its attributes. Other sources are ignored."""
    paths = [source for source in sources if isinstance(source, str | os.PathLike)]
    files = tuple(file.absolute() for path in paths for file in expand_path(path))
    for item in (output, *vars(output).values()):
        if isinstance(item, DerivedOutput):
            vars(item).update(input_paths=files)  # results are frozen
    return output


@contextmanager
def replace_atomically(*paths: StrPath) -> Iterator[list[Path]]:
    """Yield a list with a temporary sibling for each path; they replace the paths only if the block succeeds."""
    targets = _resolve_outputs(paths)
    temporary_paths = {target: target.with_name(f".partial-{secrets.token_hex(4)}-{target.name}") for target in targets}
    new_directories = sorted({parent for target in targets for parent in target.parents if not parent.exists()})
    try:
        for directory in new_directories:
            directory.mkdir(exist_ok=True)
        yield list(temporary_paths.values())
        for target, temporary_path in temporary_paths.items():
            with temporary_path.open("r+b") as file:
                os.fsync(file.fileno())
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
        try:
            _replace_targets(temporary_paths)
        except KeyboardInterrupt:  # some targets may be replaced already, and new outputs must not mix with old ones
            _replace_targets(temporary_paths)
            raise
    except BaseException as error:
        for temporary_path in temporary_paths.values():
            with suppress(OSError):
                temporary_path.unlink()
        for directory in reversed(new_directories):
            with suppress(OSError):
                directory.rmdir()
        if isinstance(error, OSError) and error.errno in _DISK_FULL_ERRORS:
            advice = f"Nothing in {targets[0].parent} was changed. Free disk space, or write elsewhere."
            raise OSError(error.errno, f"{os.strerror(error.errno)}. {advice}") from None
        raise


def _resolve_outputs(paths: Iterable[StrPath]) -> list[Path]:
    """Validate output paths. They are resolved, so that a symbolic link is written through and stays a link."""
    targets = [Path(path).expanduser().resolve() for path in paths]
    for target in targets:
        if target.exists() and not target.is_file():
            raise DataError(f"Cannot write {target}: it is a directory or a device. Give a file name.")
        if targets.count(target) > 1:
            raise DataError(f"Two outputs are both {target}. Give each its own name.")
        nearest = next(parent for parent in target.parents if parent.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise DataError(f"Cannot write {target}: {nearest} is not a writable directory. Choose another.")
    return targets


def _replace_targets(temporary_paths: dict[Path, Path]) -> None:
    for target, temporary_path in temporary_paths.items():
        if temporary_path.exists():
            temporary_path.replace(target)
