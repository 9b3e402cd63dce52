"""Firmware from a DPU program."""
