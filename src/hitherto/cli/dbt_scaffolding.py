"""Writes a project that reads a dbt project in place, with a source to fill in for each dbt source and seed."""

import json
import os
import re
import tomllib
from pathlib import Path

from hitherto.cli.scaffolding import create_file
from hitherto.errors import DeclarationError, HithertoError
from hitherto.project.dbt.loader import DbtProject
from hitherto.project.dbt.properties import Resource

SOURCES_FILE = "features/dbt_sources.py"

_HEADER = '''"""The sources and seeds of the dbt project. Resolve each TODO, and then run `hitherto plan`."""

import hitherto as ht

sources = [
'''
_KNOWN_AT_HINT = "a column with the time at which each row arrived, ht.ON_LOAD, or ht.ALWAYS for timeless data"


def create_project_from_dbt(root: Path, dbt_directory: Path) -> tuple[list[str], list[str]]:
    """Writes the settings and the sources into `root`. Returns the files written, and those that already existed."""
    root, dbt_directory = root.resolve(), dbt_directory.resolve()
    sources = _format_sources(root, DbtProject(root, dbt_directory, {}, "UTC", ()))
    try:
        is_written = {
            "pyproject.toml": _add_setting(root / "pyproject.toml", _format_path(dbt_directory, root)),
            SOURCES_FILE: create_file(root / SOURCES_FILE, sources.encode()),
            ".gitignore": create_file(root / ".gitignore", b"warehouse/\n"),
        }
    except OSError as error:
        raise HithertoError(f"cannot make a project in {root}: {error}. Give another directory.") from error
    return [name for name in is_written if is_written[name]], [name for name in is_written if not is_written[name]]


def _add_setting(path: Path, dbt_path: str) -> bool:
    """Adds `dbt_project` to the pyproject.toml at `path`, keeping its other content. Returns whether it was added."""
    text = path.read_text("utf-8-sig") if path.exists() else ""
    line = f"dbt_project = {json.dumps(dbt_path, ensure_ascii=False)}"
    if header := re.search(r"(?m)^\[tool\.hitherto\].*$", text):
        updated = f"{text[: header.end()]}\n{line}{text[header.end() :]}"
    else:
        updated = f"{text}\n[tool.hitherto]\n{line}\n".lstrip("\n")
    try:
        configured_path = tomllib.loads(text).get("tool", {}).get("hitherto", {}).get("dbt_project")
        if configured_path is None:
            tomllib.loads(updated)
    except ValueError as error:
        raise DeclarationError(f"cannot add `{line}` under [tool.hitherto] in {path}: {error}.") from None
    if configured_path is None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(updated, "utf-8")
    elif (path.parent / str(configured_path)).resolve() != (path.parent / dbt_path).resolve():
        raise DeclarationError(f"{path} already has dbt_project = {configured_path!r}. Give another directory.")
    return configured_path is None


def _format_sources(root: Path, project: DbtProject) -> str:
    """Returns a module with a source for each table that no model provides."""
    files = project.render_models({})
    names = [*project.source_names.values(), *project.seed_paths, *(name for file in files for name in file.refs)]
    model_names = {file.name for file in files}
    resources = project.properties.models | {
        project.source_names[str(table.source_name), table.name]: table for table in project.properties.sources
    }
    declarations = [
        _format_source(
            name,
            resources.get(name),
            _format_path(project.seed_paths[name], root) if name in project.seed_paths else None,
        )
        for name in dict.fromkeys(names)
        if name not in model_names
    ]
    return _HEADER + "".join(declarations) + "]\n"


def _format_source(name: str, resource: Resource | None, seed_path: str | None) -> str:
    """Returns one declaration. Its `known_at` is never guessed, since a wrong one would leak."""
    properties = resource.entry | resource.config if resource else {}
    read = (
        f"read={_quote_string(seed_path)},"
        if seed_path
        else f"read={_quote_string(f'data/{name}.parquet')},  # TODO: a path, a glob or a connector"
    )
    lines = [f"{_quote_string(name)},", read]
    unique_columns = (
        [column for test, column in resource.list_tests() if test == "unique" and column] if resource else []
    )
    lines.append(
        f"key={_quote_string(unique_columns[0])},"
        if unique_columns
        else "# key=...,  # the columns that identify a row"
    )
    if event_time := properties.get("event_time"):
        lines.append(f"event_time={_quote_string(event_time)},")
    if loaded_at := properties.get("loaded_at_field"):
        lines.append(f"known_at={_quote_string(loaded_at)},  # TODO: check that this is when each row arrived")
    else:
        lines.append(f'known_at="TODO",  # TODO: {_KNOWN_AT_HINT}')
    return "    ht.Source(\n" + "".join(f"        {line}\n" for line in lines) + "    ),\n"


def _quote_string(text: object) -> str:
    return json.dumps(str(text), ensure_ascii=False)


def _format_path(path: Path, root: Path) -> str:
    return Path(os.path.relpath(path, root) if path.anchor == root.anchor else path).as_posix()
