"""Time start-up and the tools. The code is in benchmarks/time_tools.py.

python tools/bench_tools.py
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from benchmarks import time_tools

    time_tools.main()
