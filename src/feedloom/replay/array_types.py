"""One type alias for each meaning of an array in offline evaluation."""

import numpy as np
from numpy.typing import NDArray

type Timestamps = NDArray[np.float64]  # Unix seconds
type RecordIndices = NDArray[np.int64]  # indices into the time-ordered events or baskets
type UserIndices = NDArray[np.integer]  # indices into `EventColumns.users`
type Coordinates = NDArray[np.float64]  # (items, 2): latitude and longitude in degrees
type Mask = NDArray[np.bool_]
type MetricValues = NDArray[np.float64]  # the last axes are (requests,) or (requests, metrics)
type BootstrapMeans = NDArray[np.float64]  # the last axis is the bootstrap sample
type FeatureMatrix = NDArray[np.floating]  # (candidates, features of the learned ranker)
type BlendFeatures = NDArray[np.float64]  # (features of the blend, candidates)
