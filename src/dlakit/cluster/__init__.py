"""k-means and k-NN, exact on every device."""

from dlakit.cluster._public import kmeans
from dlakit.cluster.iteration import Clustering

__all__ = ["Clustering", "kmeans"]
