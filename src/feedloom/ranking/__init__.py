"""From merged candidates to a page: features, rankers and the re-ranker. Importing it registers the rankers."""

from feedloom.ranking import blend as blend
from feedloom.ranking import learned as learned
from feedloom.ranking import simple as simple
