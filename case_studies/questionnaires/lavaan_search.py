"""The peer: lavaan's WLSMV fit, then a forward search by modification indices.

The search adds the residual covariance with the largest index while that passes a Bonferroni
threshold of 5%, and reuses the sample statistics. It needs Rscript and the lavaan package.
"""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SCRIPT = """
suppressMessages(library(lavaan))
answers <- read.csv("answers.csv")
model <- readLines("model.txt")
start <- proc.time()
first <- fit <- cfa(model, answers, ordered = TRUE, estimator = "WLSMV", std.lv = TRUE)
threshold <- qchisq(1 - 0.05 / choose(ncol(answers), 2), 1)
edges <- character()
repeat {
  indices <- try(modindices(fit, op = "~~", sort. = TRUE), silent = TRUE)
  if (inherits(indices, "try-error")) break
  indices <- subset(indices, lhs != rhs & lhs %in% names(answers))
  if (!isTRUE(indices$mi[1] > threshold)) break
  edge <- paste(indices$lhs[1], "~~", indices$rhs[1])
  larger <- cfa(c(model, edges, edge), slotData = first@Data, slotSampleStats = first@SampleStats,
                ordered = names(answers), estimator = "WLSMV", std.lv = TRUE,
                se = "none", test = "standard", start = fit, baseline = FALSE)
  if (!lavInspect(larger, "converged")) break
  fit <- larger
  edges <- c(edges, edge)
}
seconds <- sum((proc.time() - start)[1:2])
status <- if (file.exists("/proc/self/status")) readLines("/proc/self/status")
peak <- grep("VmHWM", status, value = TRUE)
cat(seconds, c(as.numeric(gsub("[^0-9]", "", peak)) / 1024, NaN)[1], "\\n")
cat(rowSums(lavInspect(fit, "est")$lambda)[names(answers)], "\\n")
writeLines(edges)
"""


@dataclass(frozen=True)
class PeerResult:
    edges: list
    slope: np.ndarray
    seconds: float
    megabytes: float


def lavaan_search(answers, factors):
    """Run the search on a table of answers. The time is R's CPU time after reading the file."""
    model = [f"{factor} =~ {' + '.join(items)}\n" for factor, items in factors.items()]
    with tempfile.TemporaryDirectory() as folder:
        answers.to_csv(Path(folder, "answers.csv"), index=False)
        Path(folder, "model.txt").write_text("".join(model))
        Path(folder, "search.R").write_text(SCRIPT)
        run = subprocess.run(["Rscript", "search.R"], cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"lavaan failed: {run.stderr}")
    cost, loadings, *edges = run.stdout.splitlines()
    pairs = [tuple(edge.split(" ~~ ")) for edge in edges]
    # A loading of 1 or more is an invalid model, which has no slope. Count it as 0.99.
    loading = np.clip(np.array(loadings.split(), float), -0.99, 0.99)
    return PeerResult(pairs, loading / np.sqrt(1 - loading**2), *map(float, cost.split()))
