from cupy import _gpu


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__({35: "cudaErrorInsufficientDriver", 101: "cudaErrorInvalidDevice"}[status])


def getDeviceCount():
    _gpu.start()
    if not _gpu.visible():
        raise CUDARuntimeError(35)
    return len(_gpu.visible())
