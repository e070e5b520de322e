"""The exceptions that anekit raises. Each says what went wrong, and what to do about it."""

__all__ = [
    "AnekitError",
    "DeviceError",
    "DeviceTimeoutError",
    "InexactError",
    "InternalError",
    "InvalidInputError",
    "NetworkError",
    "OperatingSystemError",
    "RangeError",
    "RefusedError",
    "UnsupportedError",
]


class AnekitError(Exception):
    """The base of them all. `cause` is what went wrong, and `remedy` is what to do about it."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause}\nhelp: {remedy}" if remedy else cause)
        self.cause = cause
        self.remedy = remedy


class InvalidInputError(AnekitError, ValueError):
    """A file, name, array or setting is missing or malformed."""


class UnsupportedError(AnekitError):
    """The input is well formed, but uses something that anekit does not implement."""


class RefusedError(AnekitError):
    """The chip is known to reject the program."""


class RangeError(AnekitError, OverflowError):
    """A value outgrew the chip's number range."""


class InexactError(AnekitError):
    """The results are further from fp32's than the tolerance allows."""


class DeviceError(AnekitError):
    """The Neural Engine or Apple's runtime failed, or gave wrong answers."""


class DeviceTimeoutError(DeviceError):
    """A call to the Neural Engine did not return in time. Its buffers' contents are undefined."""


class NetworkError(AnekitError):
    """A download failed."""


class OperatingSystemError(AnekitError):
    """The operating system failed a request, such as a write to a full disk."""


class InternalError(AnekitError):
    """anekit broke one of its own rules. Please report it."""
