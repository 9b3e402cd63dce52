"""Take a trained CNN to an edge accelerator, and show that it is right."""
