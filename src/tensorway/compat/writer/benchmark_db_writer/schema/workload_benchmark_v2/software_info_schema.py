from tensorway.runs import SoftwareInfo

__all__ = ["SoftwareInfo"]
