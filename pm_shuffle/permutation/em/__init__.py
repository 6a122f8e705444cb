"""Monte Carlo EM for the models that the step samples."""
