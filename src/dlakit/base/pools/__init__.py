"""One map for a job's items: in this process, or on Dask's workers. Dask is imported only for the second."""

from dlakit.base.pools.pool import IN_PROCESS, Pool, Where, WorkerError, one_blas_thread

__all__ = ["IN_PROCESS", "Pool", "Where", "WorkerError", "one_blas_thread"]
