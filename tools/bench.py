"""Time the scripts, bare MuJoCo and the peers. The code is in benchmarks/time_scripts.py.

python tools/bench.py --threads 1 2
"""

import sys
from pathlib import Path


def main() -> None:
    tools = Path(__file__).resolve().parent
    sys.path[:0] = [str(tools.parent), str(tools)]
    from benchmarks import time_scripts

    time_scripts.main()


if __name__ == "__main__":
    main()
