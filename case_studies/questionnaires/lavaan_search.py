"""The peer: lavaan's WLSMV fit, then a forward search by modification indices.

The search adds the parameter with the largest index while that passes a Bonferroni threshold of
5%, or for a given number of steps, and reuses the sample statistics. It passes over an addition
with which the fit does not converge or is unidentified. It needs Rscript and the lavaan package.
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
steps <- as.numeric(commandArgs(TRUE)[1])
kinds <- commandArgs(TRUE)[-1]
items <- names(answers)
start <- proc.time()
first <- fit <- cfa(model, answers, ordered = TRUE, estimator = "WLSMV", std.lv = TRUE)
tests <- choose(length(items), 2) + ("=~" %in% kinds) * length(items) * (length(model) - 1)
threshold <- if (is.finite(steps)) 0 else qchisq(1 - 0.05 / tests, 1)
added <- character()
record <- function() {
  implied <- fitted(fit)$cov[items, items]
  valid <- suppressWarnings(lavInspect(fit, "post.check"))
  cat(as.integer(valid), implied[lower.tri(implied)], "\\n", file = "path.txt", append = TRUE)
}
record()
ranked <- function(fit) try(modindices(fit, op = kinds, sort. = TRUE), silent = TRUE)
indices <- ranked(fit)
refused <- character()
while (length(added) < steps && is.data.frame(indices)) {
  open <- subset(indices, lhs != rhs & rhs %in% items & mi > threshold)
  line <- setdiff(paste(open$lhs, open$op, open$rhs), refused)[1]
  if (is.na(line) || length(refused) > 20) break
  larger <- cfa(c(model, added, line), slotData = first@Data, slotSampleStats = first@SampleStats,
                ordered = items, estimator = "WLSMV", std.lv = TRUE,
                se = "none", test = "standard", start = fit, baseline = FALSE)
  following <- if (lavInspect(larger, "converged")) ranked(larger)
  if (is.data.frame(following)) {
    fit <- larger
    indices <- following
    added <- c(added, line)
    record()
  } else refused <- c(refused, line)
}
seconds <- sum((proc.time() - start)[1:2])
status <- if (file.exists("/proc/self/status")) readLines("/proc/self/status")
peak <- grep("VmHWM", status, value = TRUE)
cat(seconds, c(as.numeric(gsub("[^0-9]", "", peak)) / 1024, NaN)[1], "\\n")
cat(rowSums(lavInspect(fit, "est")$lambda)[items], "\\n")
cat(lavInspect(fit, "est")$psi, "\\n")
writeLines(added)
"""


@dataclass(frozen=True)
class PeerResult:
    """``implied`` has the pairs' correlations after each step, and ``valid`` a flag for each."""

    edges: list
    cross_loadings: list
    slope: np.ndarray
    corr: np.ndarray
    implied: np.ndarray
    valid: np.ndarray
    seconds: float
    megabytes: float


def run_r(script, folder, *arguments):
    """Run an R script in a folder, and return what it prints."""
    Path(folder, "script.R").write_text(script)
    command = ["Rscript", "script.R", *map(str, arguments)]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"R failed: {run.stderr}")
    return run.stdout


def lavaan_search(answers, factors, cross_loadings=False, steps=np.inf):
    """Run the search on a table of answers. The time is R's CPU time after reading the file."""
    model = [f"{factor} =~ {' + '.join(items)}\n" for factor, items in factors.items()]
    with tempfile.TemporaryDirectory() as folder:
        answers.to_csv(Path(folder, "answers.csv"), index=False)
        Path(folder, "model.txt").write_text("".join(model))
        printed = run_r(SCRIPT, folder, steps, "~~", *["=~"] * cross_loadings)
        path = np.loadtxt(Path(folder, "path.txt"), ndmin=2)
    cost, loadings, corr, *added = printed.splitlines()
    found = (
        [tuple(line.split(kind)) for line in added if kind in line] for kind in (" ~~ ", " =~ ")
    )
    # A loading of 1 or more is an invalid model, which has no slope. Count it as 0.99.
    loading = np.clip(np.array(loadings.split(), float), -0.99, 0.99)
    estimates = (
        loading / np.sqrt(1 - loading**2),
        np.array(corr.split(), float).reshape(len(factors), -1),
    )
    return PeerResult(*found, *estimates, path[:, 1:], path[:, 0] == 1, *map(float, cost.split()))
