"""Read scalars from the TensorBoard logs of run directories."""

from __future__ import annotations

import contextlib
import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

EVENT_FILE_PATTERN = "events.out.tfevents.*"
RETURN_TAG = "eval/episodic_return"
SUCCESS_TAG = "eval/success_rate"
HEADER_RECORD_COUNT = 4  # The session start of a resumed run is among a file's first records.
MIN_RUNS_PER_PROCESS = 100

Point = tuple[str, int, float, float]  # tag, step, value, wall time


def read_points(run_dir: Path, tag_prefix: str = "eval/") -> list[Point]:
    """Return the scalars whose tag starts with tag_prefix, up to the first truncated or corrupt record of each file."""
    points: list[Point] = []
    encoded_prefix = tag_prefix.encode()
    for path in sorted(run_dir.glob(EVENT_FILE_PATTERN)):
        for index, record in enumerate(RawEventFileLoader(str(path)).Load()):
            if index >= HEADER_RECORD_COUNT and encoded_prefix not in record:
                continue
            event = Event.FromString(record)
            if event.HasField("session_log"):  # A resumed run purges the steps that it repeats.
                points = [point for point in points if point[1] < event.step]
            scalars = [value for value in event.summary.value if value.tag.startswith(tag_prefix)]
            points += [(value.tag, event.step, value.simple_value, event.wall_time) for value in scalars]
    return points


def select_curve(points: list[Point], tag: str) -> dict[int, float]:
    """Return the last value of tag at each step, in step order."""
    curve = {step: value for point_tag, step, value, _ in points if point_tag == tag}
    return dict(sorted(curve.items()))


def read_curve(run_dir: Path, tag: str = RETURN_TAG) -> dict[int, float]:
    return select_curve(read_points(run_dir, tag), tag)


def get_cache_key(run_dir: Path) -> str:
    files = {path.absolute(): path.stat() for path in sorted(run_dir.glob(EVENT_FILE_PATTERN))}
    return json.dumps([(str(path), status.st_size, status.st_mtime_ns) for path, status in files.items()])


def read_in_parallel(run_dirs: list[Path]) -> list[list[Point]]:
    process_count = min(os.cpu_count() or 1, len(run_dirs) // MIN_RUNS_PER_PROCESS)
    if process_count < 2:
        return [read_points(run_dir) for run_dir in run_dirs]
    with ProcessPoolExecutor(process_count) as pool:
        return list(pool.map(read_points, run_dirs, chunksize=20))


def read_evaluation_logs(run_dirs: list[Path], cache_path: Path | None) -> list[list[Point]]:
    """Return each run's eval/ scalars. They are cached because TensorBoard computes every checksum in Python."""
    cache = {}
    if cache_path:
        with contextlib.suppress(OSError, ValueError):  # A missing or truncated cache is rebuilt.
            cache = json.loads(cache_path.read_bytes())
    keys = [get_cache_key(run_dir) for run_dir in run_dirs]
    uncached = {key: run_dir for key, run_dir in zip(keys, run_dirs, strict=True) if key not in cache}
    cache |= zip(uncached, read_in_parallel(list(uncached.values())), strict=True)
    if cache_path and uncached:
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_text(json.dumps({key: cache[key] for key in keys}), encoding="utf-8")
    return [cache[key] for key in keys]
