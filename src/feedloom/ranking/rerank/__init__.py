"""Re-ranking: selects the page from the ranked candidates, one position at a time.

- `slots` decides which sources may fill a position: pins, reserved slots and shares.
- `quotas` gives the user's interests, and some sources, a minimum part of the page.
- `constraints` rejects or penalises a candidate, given the items already on the page.
- `strategies` values the remaining candidates: greedy, MMR or DPP. `similarity` compares items for these two.
- `page_filling` combines them, and `rejections` names the reason why each other candidate was not selected.
- `selection` is the entry point.
"""

from feedloom.ranking.rerank.selection import PageSelection, Reranker
from feedloom.ranking.rerank.slots import SlotAllocation

__all__ = ["PageSelection", "Reranker", "SlotAllocation"]
