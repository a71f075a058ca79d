"""A watch for the peers that the usual timer refuses."""


class WaitingWatch:
    """Times a call that waits for the device in mid-call. Its time includes that wait, as it does for its users."""

    def __init__(self, call) -> None:
        self._call = call

    def once(self) -> tuple[float, bool]:
        return self.sample(1), False

    def sample(self, calls: int) -> float:
        import cupy

        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        for _ in range(calls):
            self._call()
        stop.record()
        stop.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, stop)) * 1e3 / calls
