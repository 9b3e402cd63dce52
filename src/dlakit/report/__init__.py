"""What the commands work out and show: rankings, accuracy and comparisons."""
