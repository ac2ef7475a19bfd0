"""Filters as users write them, translated exactly into the predicates of the kernel."""
