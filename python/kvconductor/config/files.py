"""Reads a coordinator's file, and replaces it safely."""

import itertools
import json
import os
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvconductor.config.migration import Migration, migrate
from kvconductor.errors import InvalidInputError


def migrate_file(path: str | os.PathLike[str], *, write: bool = False) -> Migration:
    """Resolves a coordinator's JSON file. With `write`, also updates it and keeps the old one beside it."""
    file = Path(path)
    try:
        document = json.loads(file.read_bytes(), object_pairs_hook=_without_repeats if write else None)
        migration = migrate(document)
    except InvalidInputError as error:
        raise InvalidInputError(f"{file}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{file} is not valid JSON: {error}") from None
    if not write:
        return migration
    if migration.document == document:
        outcome = f"{file} is up to date"
    else:
        # Resolved, so that a link keeps pointing at the updated file.
        backup = _replace(file.resolve(), json.dumps(migration.document, indent=2, ensure_ascii=False) + "\n")
        outcome = f"updated {file}; the old file is {backup}"
    return replace(migration, notices=[*migration.notices, outcome])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise InvalidInputError(f"{key}: appears {count} times in one object, and writing would keep one")
    return dict(pairs)


def _replace(file: Path, text: str) -> Path:
    names = (f"{file.name}.bak{f'.{number}' if number else ''}" for number in itertools.count())
    backup = next(path for path in map(file.with_name, names) if not os.path.lexists(path))
    with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch:
        draft = Path(scratch, file.name)
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        _copy_access(file, draft)
        old = shutil.copyfile(file, Path(scratch, backup.name))
        _copy_access(file, old)
        old.replace(backup)
        draft.replace(file)
    return backup


def _copy_access(source: Path, target: Path) -> None:
    shutil.copymode(source, target)
    if os.geteuid() == 0:  # Under sudo the coordinator's own user must still be able to read it.
        owner = source.stat()
        os.chown(target, owner.st_uid, owner.st_gid)
