"""What both halves need from the libraries beneath them. It knows nothing of either half."""
