"""The interfaces of the tools that dlakit replaces."""
