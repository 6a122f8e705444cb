"""`adjust`: the model-free estimate, sharpened by the likelihood as far as the two agree."""
