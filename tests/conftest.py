import matplotlib
from hypothesis import HealthCheck, settings

matplotlib.use("Agg")
# A first call may compile, so no example has a deadline.
settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")
