"""What the tests' warm parents import. Many families lie in modules of tests, which import these too."""

from importlib import import_module

from raytrain.trainables.family import PRELOAD

for module in (
    PRELOAD,
    "pytest",
    "hypothesis",
    "ray.tune",
    "raytrain.driver.sweep",
    "tests.support.children",
):
    import_module(module)
