"""The per-example gradient engine: forward under vmap, backward by ordinary autograd."""

from dpadv.gradients.batch import ExampleGradients
from dpadv.gradients.channels_last import channels_last_ops
from dpadv.gradients.engine import example_gradients, map_examples
from dpadv.gradients.guards import PrivacyError, SlowPathWarning

__all__ = [
    "ExampleGradients",
    "PrivacyError",
    "SlowPathWarning",
    "channels_last_ops",
    "example_gradients",
    "map_examples",
]
