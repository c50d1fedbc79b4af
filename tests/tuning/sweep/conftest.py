from tests.support.sweeps import in_process, tune  # noqa: F401
