"""From a graph to a loadable: lower and place, plan from shapes alone, choose scales, then bind the numbers."""
