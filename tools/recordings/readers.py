"""Read any container as nested dicts and lists of arrays, without executing code from it."""

import json
import re
import zipfile
from collections import Counter
from pathlib import Path
from typing import IO, Any

import numpy as np

from .arrays import ConversionError, check_size, collect_within_limit, get_natural_sort_key
from .pickles import read_pickle, read_torch

CSV_SUFFIXES = {".csv", ".tsv", ".txt", ".dat"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
BINARY_SUFFIXES = {".pkl", ".pickle", ".npy", ".npz", ".h5", ".hdf5", ".pt", ".pth"}
LEGACY_TORCH_MAGIC = b"\x80\x02\x8a\nl\xfc\x9c"
FORMATS = "a pickle, .npy, .npz, HDF5, torch.save, CSV, JSON, Parquet or Arrow file"


def read_recording(source: str) -> Any:
    """`source` is a file, a directory, or the id of a downloaded Minari dataset."""
    path = Path(source)
    if not path.exists() and re.fullmatch(r"[\w/-]+-v\d+", source):
        from minari.storage.datasets_root_dir import get_dataset_path

        path = get_dataset_path(source)
    if not path.exists():
        raise ConversionError("there is no file, directory or downloaded Minari dataset of that name.")
    return read_directory(path) if path.is_dir() else read_file(path)


def read_file(path: Path) -> Any:
    """Binary formats are identified by their first bytes, because a .pkl file is often another format."""
    check_size(path.stat().st_size)
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        magic = file.read(64)
        file.seek(0)
        if not magic:
            raise ConversionError(f"{path.name} is empty. Save or download it again.")
        if magic.startswith(b"version https://git-lfs"):
            raise ConversionError("it is a Git LFS pointer, not the data. Fetch it with: git lfs pull")
        if magic.startswith(b"\x93NUMPY"):
            return read_npy(file)
        if magic.startswith(b"PK\x03\x04"):
            return read_zip(path)
        if magic.startswith(LEGACY_TORCH_MAGIC):
            return read_torch(path)
        if magic.startswith(b"\x89HDF"):
            import h5py

            return read_hdf5_group(h5py.File(path))  # The file closes when its datasets are released.
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")) or suffix in CSV_SUFFIXES:
            from . import tables  # Only tables need pyarrow.

            return tables.read_csv(path) if suffix in CSV_SUFFIXES else tables.read_shards([path])
        if suffix in JSON_SUFFIXES:
            return read_json(path)
        if magic.startswith((b"\x80", b"(", b"]", b"}", b"ccollections", b"cnumpy")):
            return read_pickle(file)
    raise ConversionError(f"it is not {FORMATS}. Unpack it, or save it in one of those formats.")


def read_json(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() != ".json":  # JSON Lines, as one array with the same line numbers
        text = "[" + re.sub(r"\n\s*", r",\g<0>", text.strip()) + "]"
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ConversionError(f"{path.name} is not valid JSON: {error}. JSON Lines needs the suffix .jsonl.") from None


def read_npy(file: IO[bytes]) -> Any:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    check_size(np.prod(shape, dtype=float) * dtype.itemsize)
    if dtype.hasobject:
        return read_pickle(file)
    file.seek(0)
    return npy.read_array(file)


def read_zip(path: Path) -> Any:
    """Both np.savez and torch.save write a zip archive."""
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        if any(name.endswith("/data.pkl") for name in archive.namelist()):
            return read_torch(path)
        if not all(name.endswith(".npy") for name in archive.namelist()):
            raise ConversionError(f"it is an archive or a workbook, not {FORMATS}. Unpack it, or save it as CSV.")
        arrays: dict[str, Any] = {}
        for member in archive.namelist():
            name = member.removesuffix(".npy")
            try:
                arrays[name] = np.empty(0) if name in ("info", "infos") else read_npy(archive.open(member))
            except ConversionError as error:
                arrays[name] = error  # Raised only if the array is needed.
    return arrays


def read_hdf5_group(group: Any, ancestors: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Follows links. Datasets stay unread, so ignored ones such as images cost nothing."""
    tree = {}
    for name, item in group.items():
        if item is None:
            raise ConversionError(f"{name} is a broken link, {group.get(name, getlink=True)}. Restore its target.")
        if hasattr(item, "shape"):
            tree[name] = item
        elif hasattr(item, "items") and item not in (*ancestors, group):
            tree[name] = read_hdf5_group(item, (*ancestors, group))
    return tree


def read_directory(directory: Path) -> Any:
    """A Minari dataset, the shards of one table, or one file for each episode or array."""
    if (directory / "data").is_dir():
        directory = directory / "data"
    paths = sorted(filter(Path.is_file, directory.rglob("*")), key=get_natural_sort_key)
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts)]
    metadata_path = directory / "metadata.json"
    if metadata_path in paths and "minari_version" in (metadata := read_json(metadata_path)):
        check_size(sum(path.stat().st_size for path in paths))
        return read_minari(directory, metadata)
    if shards := [path for path in paths if path.suffix in (".parquet", ".arrow") and path.name[:6] != "cache-"]:
        from . import tables

        return tables.read_shards(shards)
    paths = [path for path in paths if path.parent == directory]
    data_paths = [path for path in paths if path.suffix.lower() in CSV_SUFFIXES | BINARY_SUFFIXES]
    json_paths = [path for path in paths if path.suffix.lower() in JSON_SUFFIXES]  # Metadata, if beside other files.
    paths = data_paths or json_paths
    if not paths:
        raise ConversionError(f"the directory contains neither a Minari dataset nor {FORMATS}.")
    if duplicate := next((stem for stem, count in Counter(path.stem for path in paths).items() if count > 1), None):
        raise ConversionError(f"two of its files are named {duplicate}. Move one, or convert a single file.")
    return dict(zip((path.stem for path in paths), collect_within_limit(map(read_file, paths)), strict=True))


def read_minari(directory: Path, metadata: dict[str, Any]) -> list[dict[str, Any]]:
    import minari

    def index_tuples(value: Any) -> Any:
        """Minari stores a Tuple space as a tuple of arrays, which would be read as one item per step."""
        children = dict(enumerate(value)) if isinstance(value, tuple) else value
        return {key: index_tuples(child) for key, child in children.items()} if isinstance(children, dict) else value

    if not {"observation_space", "action_space"} <= metadata.keys():
        raise ConversionError("its metadata.json lacks the spaces, so Minari would run code. Nothing was executed.")
    collect_within_limit(map(read_file, directory.glob("[!.]*.hdf5")))  # Measures the datasets without reading them.
    return collect_within_limit(index_tuples(vars(episode)) for episode in minari.MinariDataset(directory))
