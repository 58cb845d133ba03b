from tensorway.runs import HardwareInfo

__all__ = ["HardwareInfo"]
