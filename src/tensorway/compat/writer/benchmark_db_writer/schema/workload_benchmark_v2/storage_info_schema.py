from tensorway.runs import StorageInfo

__all__ = ["StorageInfo"]
