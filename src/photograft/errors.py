"""The errors that photograft raises. Each message gives the cause and how to fix it."""


class PhotograftError(Exception):
    """Base of every error that photograft raises deliberately."""


class UsageError(PhotograftError):
    """An argument is invalid; nothing was done."""


class PictureError(PhotograftError):
    """One image cannot be used. A batch job reports it and continues."""


class DataError(PhotograftError):
    """A dataset or annotation file cannot be used."""


class OutputError(PhotograftError):
    """A result cannot be written."""


class ModelError(PhotograftError):
    """A model directory or pretrained weights cannot be loaded."""


class DeviceError(PhotograftError):
    """The requested device is unavailable."""


class TrainingError(PhotograftError):
    """Training had to stop."""


class ProcessError(PhotograftError):
    """The processes that `torchrun` started cannot communicate or are inconsistent."""
