"""Every benchmark, as Markdown tables.

python case_studies/benchmarks/run.py [--peers] [--large] [--seed N] [--runs N] [--quick]

--peers runs lavaan too, which needs R. --large adds a million and ten million rows.
"""

import os
import subprocess
import sys
from pathlib import Path

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MPLBACKEND": "agg"}
SCRIPTS = [
    "questionnaire_distributions",
    "questionnaire_search",
    "analyses",
    "shuffled_sampling",
    "shuffled_calls",
]

if __name__ == "__main__":
    for name in SCRIPTS:
        command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *sys.argv[1:]]
        subprocess.run(command, env=os.environ | ONE_THREAD, check=True)
