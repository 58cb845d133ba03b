"""TensorwayConnector, refusing no back end. The only MLA that every CPU runs is one that it refuses."""

from tensorway.engines.vllm import TensorwayConnector, layout

__all__ = ["TensorwayConnector"]

layout._CANNOT_RESUME.clear()
