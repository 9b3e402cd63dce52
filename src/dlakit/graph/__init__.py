"""Frozen, typed operators with their shape rules, and passes that rewrite graphs of them."""
