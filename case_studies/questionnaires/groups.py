"""Two groups with a gap and some shifted items: `group=` beside lavaan's score tests.

lavaan fits equal loadings and thresholds by WLSMV. It then frees the thresholds of the item with
the largest score test, one item at a time, while that passes a Bonferroni threshold of 5%. The
answers are drawn here from a multivariate probit. --quick runs one small case, without R.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))

from lavaan_search import run_r
from report import print_table

import pm_shuffle as pms

GAP, SHIFT, N_ITEMS = 0.5, 0.4, 12
# Factors, levels, rows a group, and the signs of the shifted items.
CASES = {
    "none": (2, 5, 2000, []),
    "2 up": (2, 5, 2000, [1, 1]),
    "2 up, binary": (1, 2, 2000, [1, 1]),
    "2 up, 300 rows": (2, 5, 300, [1, 1]),
    "4 up": (1, 5, 2000, [1] * 4),
    "5 up": (1, 5, 2000, [1] * 5),
    "5 up, binary": (1, 2, 2000, [1] * 5),
    "5 up, 300 rows": (1, 5, 300, [1] * 5),
    "3 up, 3 down": (1, 5, 2000, [1, -1] * 3),
}

SCRIPT = """
suppressMessages(library(lavaan))
answers <- read.csv("answers.csv")
items <- setdiff(names(answers), "group")
fitted <- function(freed) {
  cuts <- outer(freed, seq_len(max(answers[items])), paste, sep = " | t")
  cfa(readLines("model.txt"), answers, ordered = items, group = "group", std.lv = TRUE,
      parameterization = "theta", group.equal = c("loadings", "thresholds"),
      group.partial = c(cuts, ""))
}
# As in the simulation, the residuals' variances are equal.
cat(paste0(items, " ~~ c(1, 1) * ", items), sep = "\\n", file = "model.txt", append = TRUE)
fit <- fitted(character())
freed <- character()
repeat {
  table <- parTable(fit)
  tied <- table[match(table$lhs[table$op == "=="], table$plabel), ]
  open <- setdiff(items, freed)
  tests <- do.call(rbind, lapply(open, function(item) suppressWarnings(
    lavTestScore(fit, release = which(tied$lhs == item & tied$op == "|"), univariate = FALSE)
  )$test))
  passes <- tests$p.value < 0.05 / length(items)
  if (length(freed) == 0) cat(open[passes], "\\n")
  if (!any(passes) || length(open) < 4) break
  freed <- c(freed, open[which.max(tests$X2)])
  fit <- fitted(freed)
}
cat(freed, "\\n")
cat(lavInspect(fit, "est")[[2]]$alpha, "\\n")
"""


def simulate(n_factors, n_levels, n_rows, signs, seed):
    """Return the answers, the factors, and the shifted items."""
    rng, size = np.random.default_rng(seed), N_ITEMS // n_factors
    items, second = [f"q{index}" for index in range(N_ITEMS)], np.arange(2 * n_rows) >= n_rows
    latent = rng.multivariate_normal(np.zeros(n_factors), 0.4 + 0.6 * np.eye(n_factors), 2 * n_rows)
    latent[second] = GAP + 1.1 * latent[second]
    responses = rng.uniform(0.7, 1.5, N_ITEMS) * latent.repeat(size, axis=1)
    responses += rng.normal(size=responses.shape) + rng.uniform(-0.6, 0.2, N_ITEMS)
    shifted = rng.choice(N_ITEMS, len(signs), replace=False)
    responses[np.ix_(second, shifted)] += SHIFT * np.array(signs)
    codes = np.digitize(responses, np.linspace(-2.5, 2.5, n_levels + 1)[1:-1])
    factors = {f"f{at}": items[at * size : (at + 1) * size] for at in range(n_factors)}
    answers = pd.DataFrame(codes, columns=items).assign(group=second.astype(int))
    return answers, factors, {items[at] for at in shifted}


def lavaan(answers, factors):
    """Return the items that the first score tests flag, those freed stepwise, and the gaps."""
    with tempfile.TemporaryDirectory() as folder:
        answers.to_csv(Path(folder, "answers.csv"), index=False)
        lines = [f"{factor} =~ {' + '.join(items)}\n" for factor, items in factors.items()]
        Path(folder, "model.txt").write_text("".join(lines))
        at_once, freed, gaps = map(str.split, run_r(SCRIPT, folder).splitlines())
    return set(at_once), set(freed), np.array(gaps, float)


def measure(case, seed, with_lavaan):
    answers, factors, shifted = simulate(*CASES[case], seed)
    start = time.process_time()
    fit = pms.learn_structure(answers, factors, group="group", progressbar=False)
    seconds, gap = time.process_time() - start, (fit.group_means.loc[1] - GAP).abs()
    row = {
        "errors": len(shifted ^ {*fit.dif.index[fit.dif > 0.5]}),
        "gap error": gap.mean(),
        "gap within .1": (gap < 0.1).mean(),
        "gap covered": (gap < 1.645 * fit.standard_errors["group_means"].loc[1]).mean(),
        "false additions": len(fit.graph.edges + fit.graph.cross_loadings),
        "seconds": seconds,
    }
    if with_lavaan:
        at_once, freed, gaps = lavaan(answers, factors)
        row["lavaan at once"], row["lavaan stepwise"] = len(shifted ^ at_once), len(shifted ^ freed)
        row["its gap error"] = np.abs(gaps - GAP).mean()
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--sets", type=int, default=10, help="data sets for each case")
    options = parser.parse_args()
    cases, sets = (["2 up"], 1) if options.quick else (CASES, options.sets)
    rows = []
    for index, case in enumerate(cases):
        runs = [measure(case, [1000 + index, run], not options.quick) for run in range(sets)]
        rows.append({"shifted items": case, **pd.DataFrame(runs).mean()})
    print_table("Items flagged wrongly or missed, of 12; intervals are of 90%", rows)


if __name__ == "__main__":
    main()
