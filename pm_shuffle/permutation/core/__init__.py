"""What every kernel reads: a prior's scores, a likelihood, and tables of pairs."""
