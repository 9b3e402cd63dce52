"""NVIDIA's Deep Learning Accelerator."""
