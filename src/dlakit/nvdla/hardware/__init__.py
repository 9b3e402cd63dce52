"""Facts about the hardware, as data: configurations, registers, memory layouts and buffer geometry."""
