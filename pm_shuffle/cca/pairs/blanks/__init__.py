"""Pair statistics from whole rows, which are right whenever blanks are missing at random."""
