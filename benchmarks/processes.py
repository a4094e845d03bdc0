"""Runs commands as new operating system processes, and measures their time and peak memory."""

import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import DEFAULT_RUN_COUNT, TIME_LIMIT_SECONDS

REPOSITORY_ROOT = Path(__file__).parents[1]
HITHERTO_EXECUTABLE = Path(sys.executable).with_name("hitherto")
LAUNCHER_PATH = Path(__file__).with_name("launcher.py")

Command = Sequence[str | Path]


@dataclass(frozen=True)
class ProcessResult:
    seconds: float
    peak_bytes: int
    stdout: str


def run_process(command: Command, directory: Path, variables: Mapping[str, str] | None = None) -> ProcessResult:
    """Runs `command` in `directory`, with bytecode caching on, usage reporting off and the environment `variables`."""
    environment = {**os.environ, "DO_NOT_TRACK": "1", "FEAST_USAGE": "False", **(variables or {})}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    launcher_command = [sys.executable, "-I", "-S", LAUNCHER_PATH, *command]
    process = subprocess.run(launcher_command, cwd=directory, env=environment, capture_output=True, text=True)
    if process.returncode != 0:
        raise RuntimeError(f"{command} exited with code {process.returncode}:\n{process.stdout}{process.stderr}")
    stdout, _, last_line = process.stdout.rstrip().rpartition("\n")
    seconds, peak_bytes = last_line.split()
    return ProcessResult(float(seconds), int(peak_bytes), stdout)


def run_hitherto(directory: Path, *arguments: str) -> ProcessResult:
    return run_process([HITHERTO_EXECUTABLE, *arguments], directory)


def measure_process(
    command: Command, directory: Path, setup: Callable[[], object] | None = None, run_count: int = DEFAULT_RUN_COUNT
) -> ProcessResult:
    """Returns the fastest of `run_count` runs of `command`. `setup` runs, untimed, before each.

    A slow command runs only twice: the first run may have to fill the bytecode and kernel caches.
    """
    results = []
    for _ in range(run_count):
        if setup is not None:
            setup()
        results.append(run_process(command, directory))
        if sum(result.seconds for result in results[1:]) > TIME_LIMIT_SECONDS:
            break
    return min(results, key=lambda result: result.seconds)


def write_script(path: Path, *statements: str) -> Command:
    """Writes a Python script, and returns the command that runs it."""
    path.write_text("\n".join(statements) + "\n")
    return [sys.executable, "-P", path]


def install_peer(name: str, *requirements: str) -> Path:
    """Returns the `bin` directory of a cached virtual environment, for a peer that conflicts with our dependencies."""
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    bin_directory = cache_directory / "hitherto-benchmarks" / name / "bin"
    marker_path = bin_directory.parent / "installed-requirements.txt"
    if not marker_path.exists() or marker_path.read_text() != "\n".join(requirements):
        subprocess.run([sys.executable, "-m", "venv", bin_directory.parent], check=True)
        subprocess.run([bin_directory / "pip", "install", "--quiet", *requirements], check=True)
        marker_path.write_text("\n".join(requirements))
    return bin_directory
