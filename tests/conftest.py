import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings

import mprewrite.api
from mprewrite.runtime.worker import Worker

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
tf.get_logger().setLevel("ERROR")


class KeptWorker(Worker):
    def __exit__(self, *exception):
        """Stay alive for the next test: starting TensorFlow takes longer than most tests do."""


@pytest.fixture(scope="session", autouse=True)
def shared_worker():
    worker = KeptWorker()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mprewrite.api, "Worker", lambda: worker)
        yield worker
    worker.stop()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tf.config.list_physical_devices("GPU"):
        pytest.skip("needs a GPU")
