"""The features of the learned ranker. Training and serving compute them with the same code.

Each module holds one `FeatureGroup`. To add a group, write its module and list it in `extractor.BUILT_IN_GROUPS`.
Feature names are stored in model files, so a released name keeps its meaning.

Trees cannot divide one feature by another, so many features are also given as a ratio. NaN means unknown.
"""
