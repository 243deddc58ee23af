"""Values that a process's threads share, and that stay behind when a phase is sent."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.engine.cores import computing, waiting
from pipeline.engine.shared import Shared


def test_a_copy_is_small_and_has_the_value_only_while_the_original_lives():
    shared = Shared(np.ones, 1_000_000)
    value, pickled = weakref.ref(shared.get()), pickle.dumps(shared)
    assert len(pickled) < 1000
    assert pickle.loads(pickled).get() is value()
    gc.disable()  # The budget counts on memory going with its last reference.
    try:
        del shared
        assert value() is None
    finally:
        gc.enable()
    assert pickle.loads(pickled).get().sum() == 1_000_000


def test_a_thread_that_waits_for_the_value_leaves_its_core_to_the_one_that_makes_it():
    cores, is_reading, has_core = threading.Semaphore(1), threading.Event(), threading.Event()

    def make():
        with waiting():  # As a direct read does.
            is_reading.set()
            has_core.wait()
        return 7

    def first():
        with computing(cores):
            return shared.get()

    def second():
        is_reading.wait()
        with computing(cores):
            has_core.set()
            return shared.get()

    shared = Shared(make)
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(first), pool.submit(second)]
        try:
            assert [future.result(timeout=30) for future in futures] == [7, 7]
        finally:
            cores.release()  # Or a failure would hang the tests.
