"""`Predictor`: item similarities and predictions, stored in Redis under keys of its own.

The names are imported on first use, so that `gem_reader` can be imported without loading kernels.
"""

lazy from feedloom.predictor.matrix import Matrix
lazy from feedloom.predictor.predictor import Predictor

__all__ = ["Matrix", "Predictor"]
