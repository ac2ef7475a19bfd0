"""Aggregates and top rows, which make an answer smaller than its rows."""
