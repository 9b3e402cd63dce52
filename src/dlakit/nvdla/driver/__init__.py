"""Turns a loadable's operations into register writes and waits, on any bus."""
