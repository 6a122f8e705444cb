"""From tables of answers to codes. Data frames end here."""
