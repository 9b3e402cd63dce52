"""Firmware and RTL tests from a loadable."""
