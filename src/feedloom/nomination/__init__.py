"""Candidate generation: one nominator per module, and the merger. Importing a nominator's module registers it."""

from feedloom.nomination import best_sellers as best_sellers
from feedloom.nomination import bought_together as bought_together
from feedloom.nomination import cache as cache
from feedloom.nomination import cart as cart
from feedloom.nomination import ease as ease
from feedloom.nomination import embedding_similarity as embedding_similarity
from feedloom.nomination import exploration as exploration
from feedloom.nomination import fresh as fresh
from feedloom.nomination import friends as friends
from feedloom.nomination import geohash as geohash
from feedloom.nomination import gravity as gravity
from feedloom.nomination import history as history
from feedloom.nomination import infrequent_author as infrequent_author
from feedloom.nomination import interacted_author as interacted_author
from feedloom.nomination import interests as interests
from feedloom.nomination import item_similarity as item_similarity
from feedloom.nomination import learned_interests as learned_interests
from feedloom.nomination import next_item as next_item
from feedloom.nomination import session_knn as session_knn
from feedloom.nomination import similar_author as similar_author
from feedloom.nomination import subscribed_author as subscribed_author
from feedloom.nomination import tag_affinity as tag_affinity
from feedloom.nomination import text_similarity as text_similarity
from feedloom.nomination import trending as trending
