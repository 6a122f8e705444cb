"""Every benchmark, as Markdown tables.

python case_studies/benchmarks/run.py [--peers] [--large] [--seed N] [--quick]

--peers runs lavaan too, which needs R. --large adds a million and ten million rows.
"""

import os
import subprocess
import sys
from pathlib import Path

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"}
SCRIPTS = [
    "shuffled_sampling",
    "shuffled_calls",
    "questionnaire_distributions",
    "questionnaire_search",
]

if __name__ == "__main__":
    for name in SCRIPTS:
        options = [each for each in sys.argv[1:] if each != "--large" or "shuffled" in name]
        command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *options]
        subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
