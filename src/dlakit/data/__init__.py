"""Images, data sets and preprocessing."""
