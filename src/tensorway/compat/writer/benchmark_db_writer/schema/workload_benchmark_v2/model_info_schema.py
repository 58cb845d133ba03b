from tensorway.runs import ModelInfo

__all__ = ["ModelInfo"]
