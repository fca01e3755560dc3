"""Have worker processes decode and process the pictures of the coming steps."""

import threading
from concurrent.futures import BrokenExecutor, Future
from typing import NamedTuple

import numpy as np

from hyperlaunch.data.pictures.gallery import Gallery, Picture
from hyperlaunch.data.pictures.processor import Outputs, ProcessorSpec, load_processor
from hyperlaunch.data.pictures.workers import WORKER_DIED, start_workers
from hyperlaunch.errors import HyperlaunchError

_MOST_BYTES_AHEAD = 2**31


class Request(NamedTuple):
    """Pictures by their numbers, for one call of the processor."""

    numbers: tuple[int, ...]
    text: str | None = None


def process_pictures(spec: ProcessorSpec, pictures: list[Picture], text: str | None) -> Outputs:
    outputs = load_processor(spec)([picture.image(spec.max_pixels) for picture in pictures], text)
    if "pixel_attention_mask" in outputs:  # In int64 it is nearly as large as the pixels.
        outputs["pixel_attention_mask"] = outputs["pixel_attention_mask"].astype(np.bool_)
    return outputs


class PictureReader:
    """`ask` may be called from another thread. Without workers, `get` does the work."""

    def __init__(self, gallery: Gallery, num_workers: int = 0) -> None:
        self.gallery, self.processor = gallery, load_processor(gallery.spec)
        self._pool = start_workers(num_workers) if num_workers and len(gallery) else None
        self._least_ahead = self._most_ahead = 2 * num_workers
        self._largest = 1  # bytes of a result
        self._waiting: dict[Request, None] = {}
        self._started: dict[Request, Future[Outputs]] = {}
        self._lock = threading.Lock()

    def is_asked(self, request: Request) -> bool:
        return request in self._waiting or request in self._started

    def ask(self, request: Request) -> None:
        """A `get` has to follow."""
        with self._lock:
            if self._pool is not None and not self.is_asked(request):
                self._waiting[request] = None
                self._start_more()

    def get(self, request: Request) -> Outputs:
        if self._pool is None:
            return process_pictures(*self._arguments(request))
        try:
            with self._lock:
                self._waiting.pop(request, None)
                future = self._started.pop(request, None) or self._start(request)
            outputs = future.result()
        except BrokenExecutor:
            raise HyperlaunchError(WORKER_DIED) from None
        with self._lock:
            self._largest = max(self._largest, sum(x.nbytes for x in outputs.values()))
            self._most_ahead = max(self._least_ahead, _MOST_BYTES_AHEAD // self._largest)
            self._start_more()
        return outputs

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < self._most_ahead:
            request = next(iter(self._waiting))
            self._started[request] = self._start(request)
            del self._waiting[request]

    def _start(self, request: Request) -> Future[Outputs]:
        assert self._pool is not None
        return self._pool.submit(process_pictures, *self._arguments(request))

    def _arguments(self, request: Request) -> tuple[ProcessorSpec, list[Picture], str | None]:
        return self.gallery.spec, [self.gallery[number] for number in request.numbers], request.text
