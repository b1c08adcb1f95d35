from cupy import _gpu


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__({35: "cudaErrorInsufficientDriver", 101: "cudaErrorInvalidDevice"}[status])


def getDeviceCount():
    if not _gpu.gpus():
        raise CUDARuntimeError(35)
    return _gpu.gpus()
