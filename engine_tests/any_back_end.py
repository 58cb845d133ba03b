"""TensorwayConnector, refusing no back end. The only MLA that every CPU runs is one that it refuses."""

from tensorway.engines.vllm import TensorwayConnector, worker

__all__ = ["TensorwayConnector"]

worker._CANNOT_RESUME.clear()
