"""Silva's NHS experiment, on a SIMULATED stand-in: the staff survey itself is not used.

A graph is learned from 100,000 rows of 50 binary items of 9 factors. Factor scores, with and
without its edges, then predict 11 further questions in 50,000 new rows. Each further question
depends on two of the factors. Run with --quick for a small version.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from scipy.special import expit
from scipy.stats import mannwhitneyu

sys.path.insert(0, str(Path(__file__).parents[1]))

from questionnaires.designs import DESIGNS, random_questionnaire
from questionnaires.measures import errors
from report import print_table

import pm_shuffle as pms

N_QUESTIONS = 11


def further_answers(rng, latent):
    slopes = np.zeros((latent.shape[1], N_QUESTIONS))
    for column in slopes.T:
        column[rng.choice(len(column), 2, replace=False)] = rng.uniform(0.3, 1.2, 2)
    noise = rng.standard_normal((len(latent), N_QUESTIONS))
    return latent @ slopes + noise > rng.uniform(-0.8, 0.8, N_QUESTIONS)


def held_out_auc(scores, outcome, n_train):
    """Fit a logistic regression to the first rows, and return its AUC on the rest."""
    design = np.column_stack([np.ones(len(scores)), scores])
    train, coefficients = design[:n_train], np.zeros(design.shape[1])
    for _ in range(8):
        chance = expit(train @ coefficients)
        information = (train.T * chance * (1 - chance)) @ train
        coefficients += np.linalg.solve(information, train.T @ (outcome[:n_train] - chance))
    predicted, actual = design[n_train:] @ coefficients, outcome[n_train:]
    ordered_pairs = mannwhitneyu(predicted[actual], predicted[~actual]).statistic
    return ordered_pairs / actual.sum() / (~actual).sum()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    n_train, n_test = (3_000, 1_500) if parser.parse_args(argv).quick else (100_000, 50_000)
    rng = np.random.default_rng(0)
    truth = random_questionnaire(*DESIGNS["large"][:2], rng)
    answers, latent = truth.draw(n_train + n_test, rng)
    outcomes, factors = further_answers(rng, latent), truth.graph.factors
    print("All data in this study are simulated.")

    fits = {
        "edges": pms.learn_structure(answers[:n_train], factors),
        "no edges": pms.learn_structure(answers[:n_train], factors, max_edges=0),
    }
    rows = [{"model": name, **errors(truth, f.graph.edges, f.slope)} for name, f in fits.items()]
    print_table("The fits", rows, digits=4)

    scores, rows = {}, []
    for method in "composite", "exact":
        for name, fit in fits.items():
            mean, sd = np.hsplit(fit.embed(answers, method=method).to_numpy(), 2)
            scores[f"{method}, {name}"], gap = mean, (mean - latent)[n_train:]
            covered = np.mean(np.abs(gap) < 1.645 * sd[n_train:])
            rows.append(
                {"scores": f"{method}, {name}", "MSE": np.mean(gap**2), "90% covers": covered}
            )
    print_table("The scores against the true factors", rows)

    scores["true factors"] = latent
    auc = {
        name: [held_out_auc(own, outcome, n_train) for outcome in outcomes.T]
        for name, own in scores.items()
    }
    questions = [*(f"Q{index + 1}" for index in range(N_QUESTIONS)), "mean"]
    columns = {name: [*own, np.mean(own)] for name, own in auc.items()}
    print_table("AUC on the new rows", {"question": questions} | columns)


if __name__ == "__main__":
    main()
