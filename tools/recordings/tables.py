"""Read CSV, Parquet and Arrow tables as named arrays."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet

from .arrays import ConversionError, check_size, collect_within_limit, format_names

NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|true|false|\[.*\]", re.IGNORECASE | re.DOTALL)


def convert_column(column: Any) -> Any:
    """An array, or a list of arrays when the rows differ in length."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_struct(column.type):
        return {field.name: convert_column(child) for field, child in zip(column.type, column.flatten(), strict=True)}
    if not hasattr(column, "value_lengths") or not pa.types.is_nested(column.type):
        return column.to_numpy(zero_copy_only=False)
    lengths = column.value_lengths().fill_null(0).to_numpy()
    rows = split_rows(convert_column(column.flatten()), lengths)
    if column.null_count and isinstance(rows, list):
        return [row if length else None for row, length in zip(rows, lengths, strict=True)]
    return rows


def split_rows(values: Any, lengths: np.ndarray) -> Any:
    if isinstance(values, dict):
        return {name: split_rows(child, lengths) for name, child in values.items()}
    if isinstance(values, np.ndarray) and len(set(lengths)) == 1:
        return values.reshape(len(lengths), lengths[0], *values.shape[1:])
    return [values[end - length : end] for end, length in zip(lengths.cumsum(), lengths, strict=True)]


def iterate_batches(path: Path) -> Any:
    """The record batches of a Parquet file, a Feather file, or an Arrow stream as Hugging Face's `datasets` saves."""
    source = pa.memory_map(str(path))
    if source.read_at(4, 0) == b"PAR1":
        return pyarrow.parquet.ParquetFile(source).iter_batches()
    if source.read_at(6, 0) == b"ARROW1":
        dataset = pyarrow.dataset.dataset(path, format="arrow")
        check_size(4 * dataset.count_rows() * len(dataset.schema))
        return dataset.to_batches(batch_readahead=0)
    return pa.ipc.open_stream(source)


def read_shards(paths: list[Path]) -> dict[str, Any]:
    table = pa.Table.from_batches(collect_within_limit(batch for path in paths for batch in iterate_batches(path)))
    return {name: convert_column(table[name]) for name in table.column_names}


def count_numbers(cells: list[str]) -> int:
    return sum(bool(NUMBER_PATTERN.fullmatch(cell.strip())) for cell in cells)


def find_separator(lines: list[str]) -> str:
    """A comma may also be a decimal point, so it separates only if a semicolon or a tab does not."""
    for separator in ";\t,":
        rows = list(csv.reader(lines, delimiter=separator))
        rows = rows[1:][-5:] or rows  # Below the header
        if 2 * sum(len(row) > 1 and count_numbers(row) > 0 for row in rows) > len(rows):
            return separator
    return " "


def find_header(rows: list[list[str]]) -> tuple[int, list[str]]:
    """The index of the first data row, and the column names. A title or units may surround the header row."""
    counts = [count_numbers(row) for row in rows]
    if not any(counts):
        raise ConversionError("it contains no rows of numbers. A table must be UTF-8 text, with one row per step.")
    start = next(i for i, count in enumerate(counts) if 2 * count > max(counts))
    cells = [cell.strip() for cell in rows[start] if cell.strip()]
    if len(cells) > 1 and cells == [str(i) for i in range(len(cells))]:  # pandas numbers unnamed columns.
        start += 1
    if start == 0:
        return 0, []
    header = max(reversed(rows[:start]), key=lambda row: len(set(row) - {""}))
    if any(count_numbers(row) and len(row) == len(header) and all(row) for row in rows[1:start]):
        raise ConversionError(f"a row above row {start + 1} mixes numbers and text. Write plain numbers, such as -1.5.")
    return start, [name.strip("# \t") for name in header]


def convert_csv_column(column: Any) -> Any:
    """Text stays text, except for Booleans and for vectors printed into one cell."""
    if pa.types.is_null(column.type):
        return np.full(len(column), np.nan)
    if not pa.types.is_string(column.type):
        return convert_column(column)
    text = pc.utf8_trim_whitespace(column)
    if pc.all(pc.starts_with(text, "[")).as_py():
        text = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(pc.replace_substring_regex(text, r"[][,]", " ")))
        return convert_column(text)
    if pc.all(pc.is_in(pc.utf8_lower(text), pa.array(["true", "false"]))).as_py():
        return convert_column(pc.equal(pc.utf8_lower(text), "true"))
    return convert_column(text)


def read_csv(path: Path) -> dict[str, Any]:
    """Columns without a header are named by their position, from 0."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line for line in file if line.strip(' \t\n,;"') and not line.startswith("```")]
    separator = find_separator(lines[:50])
    if separator == " ":
        separator = "\t"
        lines = [separator.join(line.lstrip("#").split()) + "\n" for line in lines]
    rows = list(csv.reader(lines[:50], delimiter=separator))
    start, header = find_header(rows)
    has_comma = any(re.fullmatch(r"\S*\d,\d\S*", cell) for row in rows[start:] for cell in row)
    table = pyarrow.csv.read_csv(
        io.BytesIO("".join(lines[start:]).encode()),
        pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(decimal_point="," if has_comma and separator != "," else "."),
    )
    used_positions = [position for position, column in enumerate(table.columns) if column.null_count < len(column)]
    names = {position: name for position, name in enumerate(header) if name}
    if header and (max(names) >= table.num_columns or max(used_positions) >= len(header)):
        raise ConversionError(f"its header ({format_names(header)}) does not match its {table.num_columns} columns.")
    if len(set(names.values())) < len(names):
        raise ConversionError(f"its header ({format_names(header)}) gives two columns one name. Rename one.")
    names = {position: f"column {position}" if header else str(position) for position in used_positions} | names
    return {names[position]: convert_csv_column(table[position]) for position in sorted(names)}
