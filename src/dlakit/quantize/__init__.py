"""Calibration and scales."""
