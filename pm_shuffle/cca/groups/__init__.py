"""Groups: their means and variances on the factors, and the items that work differently."""
