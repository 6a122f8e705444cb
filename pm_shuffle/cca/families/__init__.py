"""The families of edges, and the distribution functions behind them."""
