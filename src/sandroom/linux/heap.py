"""glibc keeps what is freed in the middle of its heaps, until it is asked."""

import ctypes


def give_back_free_memory() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has no need of it
        trim(0)
