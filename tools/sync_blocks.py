"""Copy one file's shared blocks over the same blocks in every other script.

python tools/sync_blocks.py gail.py
"""

import re
import sys
from pathlib import Path

import tyro

ROOT = Path(__file__).resolve().parent.parent
# A block runs from its marker to the next line that starts with "# --- ", or to the end of the file.
BLOCK = re.compile(r"^# --- shared: (\S+) ---\n.*?(?=\n+# --- |\n*\Z)", re.MULTILINE | re.DOTALL)


def list_python_files(root: Path) -> list[Path]:
    return sorted(root.glob("*.py"))


def read_blocks(path: Path) -> dict[str, str]:
    """The text of each block in the file, marker included, by name."""
    text = path.read_text(encoding="utf-8")
    blocks = {match[1]: match[0] for match in BLOCK.finditer(text)}
    if text.count("# --- shared") != len(blocks):
        sys.exit(f"{path} has a marker that is misspelled, repeated or has an empty block. Nothing was copied.")
    return blocks


def sync_blocks(source: Path, /, root: Path = ROOT) -> None:
    """Copy the source's shared blocks to the other files. To add a block to a file, write its marker and `...`.

    Args:
        source: The file whose blocks are copied.
        root: The directory of the scripts.
    """
    if not source.is_file():
        sys.exit(f"{source} is not a file.")
    blocks = read_blocks(source)
    # Read every file before writing any, so that an invalid marker changes nothing.
    blocks_by_path = {path: read_blocks(path) for path in list_python_files(root)}
    for path, copies in blocks_by_path.items():
        if stale := [name for name, text in copies.items() if blocks.get(name, text) != text]:
            text = BLOCK.sub(lambda match: blocks.get(match[1], match[0]), path.read_text(encoding="utf-8"))
            path.write_text(text, encoding="utf-8", newline="\n")
            print(f"{path.relative_to(root)}: {', '.join(stale)}")


if __name__ == "__main__":
    tyro.cli(sync_blocks)
