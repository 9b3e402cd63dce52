"""NVIDIA's loadable format: the container, the descriptors inside it, and what dlakit adds."""
