from tensorway.errors import TensorwayError


class WeightsError(TensorwayError):
    """A version is not there or does not fit, or its name has another publisher."""


class NoRoomError(WeightsError):
    """The nodes can pin no more."""


class InterruptedPublishError(WeightsError):
    """A publisher lost its hold on the name, or a node lost what it had stored. It tries once more by itself."""
